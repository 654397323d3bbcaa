"""What the driver knows of the labels' noise, and how it guides each update."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.config import Config
from prefray.data.pairs import Pair
from prefray.data.pairset import Indices, PairSet
from prefray.model.objective import Guidance
from prefray.noise.estimate import Estimate, FlipRate


class NoiseModel:
    def __init__(self, config: Config, pairs: PairSet | None) -> None:
        self.asked = config.loss.epsilon
        self.rate = FlipRate(pairs) if pairs else None

    def for_evaluation(self) -> Guidance:
        estimated = self.rate.epsilon if self.rate else 0.0
        return Guidance(estimated if self.asked == "auto" else self.asked or 0.0)

    def guide(self, indices: Indices, pairs: Sequence[Pair]) -> Guidance:
        """This may be asked again for the same batch, so it changes nothing."""
        return self.for_evaluation()

    def observe(
        self, indices: Indices, pairs: Sequence[Pair], margins: NDArray[np.float32]
    ) -> dict[str, Any]:
        line = {} if self.asked is None else {"epsilon": self.for_evaluation().epsilon}
        if self.rate:
            self.rate.observe(indices, margins)
        return line

    def wants_margins(self, done_steps: int) -> bool:
        """Must be false for this step once `review` has been called."""
        return False

    def review(self, margins: NDArray[np.float32]) -> None:
        """Take in the present margins of all training pairs."""

    def summary(self) -> dict[str, Any]:
        return asdict(self.rate.estimate if self.rate else Estimate(0, 0, 0.48, False))

    def state_dict(self) -> dict[str, Any]:
        if not (rate := self.rate):
            return {}
        kept = {name: getattr(rate, name) for name in ("trained", "squares", "mass", "bins")}
        return kept | {"estimate": asdict(rate.estimate)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.rate:
            vars(self.rate).update(state | {"estimate": Estimate(**state["estimate"])})
