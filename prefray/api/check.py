"""Check a config and its data, and plan the run, without loading weights."""

from typing import Any

import torch

from prefray.api.stages import refuse_arguments, rehearse
from prefray.cluster.connect import connected, has_cluster
from prefray.cluster.hardware import GPUS
from prefray.cluster.nodes import live_nodes, possible_nodes, this_machine
from prefray.cluster.place import place
from prefray.cluster.placement import Placement, training_needs
from prefray.cluster.request import ACCELERATOR
from prefray.config import ConfigLike
from prefray.config.load import load_to_check
from prefray.config.stages import stages_of
from prefray.console import say
from prefray.errors import PrefrayError
from prefray.model.load import fastest_precision, local_device
from prefray.model.memory import free_bytes
from prefray.rollout.judges.function import JudgeFunction
from prefray.spec.memory import RunMemory
from prefray.spec.run import RunSpec, prepare_run

ASSUMED_GPU = "H100"


def check(
    config: ConfigLike,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    judge: JudgeFunction | None = None,
) -> dict[str, Any]:
    """Return what `prefray check --json` prints. The arguments are those of `train`."""
    if (settings := load_to_check(config)).stages:
        refuse_arguments(train_data=train_data, eval_data=eval_data, judge=judge)
        return {"stages": rehearse(stages_of(settings), planned)}
    return planned(prepare_run(settings, train_data, eval_data, judge))


def planned(spec: RunSpec) -> dict[str, Any]:
    config, nodes = spec.config, this_machine()
    needs = training_needs(config, bool(spec.models.policy.adapter))
    if has_cluster():
        with connected():
            Placement(needs, config.cluster)
            nodes = possible_nodes() or live_nodes()
    requests, shortfall = place(needs, nodes)
    if shortfall:
        say(f"On this machine {shortfall}")
    on_gpu, precision, assumed = bool(requests[0].gpus), config.model.precision, None
    if not on_gpu:
        capacity = free_bytes(torch.device("cpu"))
    elif local_device().type == "cuda" and not has_cluster():
        capacity = free_bytes(local_device())
    else:
        named = [config.trainer.accelerator, *(node.labels.get(ACCELERATOR) for node in nodes)]
        assumed = next((name for name in named if name in GPUS), ASSUMED_GPU)
        capacity = GPUS[assumed].capacity
    if precision == "auto":
        precision = "bf16" if on_gpu and local_device().type == "cpu" else fastest_precision()
    found = RunMemory.of(spec, precision).on(nodes, capacity)
    if on_gpu and not (assumed or shortfall or found["fits"]):
        raise PrefrayError(
            f"the run does not fit in this machine's {capacity / 2**30:.1f} GiB a GPU;"
            " prefray plan finds the least change with which it does"
        )
    return {
        "data": spec.report,
        "steps": spec.steps,
        "learning_rate": config.train.learning_rate,
        **{name: found[name] for name in ("precision", "placement", "memory", "budget")},
        "assumed_gpu": assumed,
    }
