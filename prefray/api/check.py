"""Check a config and its data, and plan the run, without loading weights."""

from typing import Any

import torch

from prefray.api.stages import refuse_arguments, rehearse
from prefray.cluster.connect import connected, has_cluster
from prefray.cluster.nodes import this_machine
from prefray.cluster.place import place
from prefray.cluster.placement import Placement, role_needs
from prefray.config import ConfigLike
from prefray.config.load import load_to_check
from prefray.config.stages import stages_of
from prefray.console import say
from prefray.model import lora
from prefray.model.load import DTYPES, Precision, fastest_precision, local_device, skeleton
from prefray.model.memory import LARGEST_PACK, estimate_token_bytes, state_bytes
from prefray.model.source import ModelSource
from prefray.rollout.judges.function import JudgeFunction
from prefray.spec.run import RunSpec, prepare_run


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
    if has_cluster():
        with connected():
            requests = list(
                Placement(role_needs(spec.config), spec.config.cluster).requests.values()
            )
    else:
        requests, shortfall = place(role_needs(spec.config), this_machine())
        if shortfall:
            say(f"On this machine {shortfall}")
    placement = {
        request.needs.role: {
            "workers": request.needs.settings.workers,
            "device": "cuda" if request.gpus else "cpu",
            "gpus": request.gpus,
        }
        for request in requests
    }
    device = "cuda" if requests[0].gpus else "cpu"
    precision = spec.config.model.precision
    if precision == "auto":
        precision = "bf16" if device != local_device().type == "cpu" else fastest_precision()
    return {
        "data": spec.report,
        "steps": spec.steps,
        "precision": precision,
        "placement": placement,
        "memory": memory(spec, precision, device),
    }


def memory(spec: RunSpec, precision: Precision, device: str) -> dict[str, dict[str, int]]:
    """Bytes for each worker of a role: its weights and their state, and a pack's activations."""
    width = DTYPES[precision].itemsize
    online = spec.config.online
    sizes = spec.train.tokens() + (2 * online.max_new_tokens if online else 0)
    batch = (
        min(max(spec.config.train.batch_size, spec.order.pairs_per_batch), len(sizes))
        * sizes.mean()
    )
    budget = spec.config.trainer.tokens_per_pack or LARGEST_PACK[device]
    tokens = max(int(sizes.max()), min(budget, int(batch)))

    def role(source: ModelSource, trains: bool) -> dict[str, int]:
        with torch.device("meta"):
            model = skeleton(source, precision)
        needs = estimate_token_bytes(model, width)
        if trains:
            lora.adapt(model, source, spec.config.model.lora)
            weights = sum(state_bytes(model, spec.config.trainer, width))
        else:
            weights = width * model.num_parameters()
        keeps = trains and not spec.config.trainer.recompute
        return {
            "weights": weights,
            "activations": int(tokens * (needs.kept if keeps else needs.recomputed)),
        }

    roles = {"trainer": role(spec.models.policy, trains=True)}
    if spec.models.reference:
        roles["reference"] = role(spec.models.reference, trains=False)
    if spec.generation:
        roles["generator"] = role(spec.models.policy, trains=False)
    return roles
