"""Choose the objective that a config asks for."""

from prefray.config import Config
from prefray.losses import LossFunction
from prefray.model.objective import Objective, PairObjective
from prefray.model.unpaired import KtoObjective, SftObjective


def objective_of(
    config: Config, function: LossFunction | None = None, thumbs_up: float = 0.5
) -> Objective:
    """`thumbs_up` is their share of the data, by which KTO weighs the two thumbs."""
    if config.loss.type == "sft":
        return SftObjective()
    if config.loss.type == "kto":
        return KtoObjective(config.loss, thumbs_up)
    return PairObjective(config.loss, function, config.is_reward)
