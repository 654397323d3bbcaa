"""Check a config and its data, and plan the run, without loading weights."""

from typing import Any

import torch

from prefray.cluster.connect import connected, has_cluster
from prefray.cluster.nodes import this_machine
from prefray.cluster.place import place
from prefray.config import ConfigLike, load_config
from prefray.driver.job import Job, prepare_job
from prefray.driver.staff import Staff, wants
from prefray.model import lora
from prefray.model.load import DTYPES, Precision, fastest_precision, local_device, skeleton
from prefray.model.locate import Located
from prefray.model.memory import LARGEST_PACK, estimate_token_bytes, state_bytes
from prefray.online.judges.function import JudgeFunction
from prefray.report.console import say


def check(
    config: ConfigLike,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    judge: JudgeFunction | None = None,
) -> dict[str, Any]:
    """Return what `prefray check --json` prints. The arguments are those of `train`."""
    job = prepare_job(load_config(config), train_data, eval_data, judge)
    if has_cluster():
        with connected():
            requests = list(Staff(job.config).requests.values())
    else:
        requests, shortfall = place(wants(job.config), this_machine())
        if shortfall:
            say(f"On this machine {shortfall}")
    placement = {
        request.want.role: {
            "workers": request.want.settings.workers,
            "device": "cuda" if request.gpus else "cpu",
            "gpus": request.gpus,
        }
        for request in requests
    }
    device = "cuda" if requests[0].gpus else "cpu"
    precision = job.config.model.precision
    if precision == "auto":
        precision = "bf16" if device != local_device().type == "cpu" else fastest_precision()
    return {
        "data": job.report,
        "steps": job.steps,
        "precision": precision,
        "placement": placement,
        "memory": memory(job, precision, device),
    }


def memory(job: Job, precision: Precision, device: str) -> dict[str, dict[str, int]]:
    """Bytes for each worker of a role: its weights and their state, and a pack's activations."""
    width = DTYPES[precision].itemsize
    online = job.config.online
    sizes = job.train.tokens() + (2 * online.max_new_tokens if online else 0)
    batch = min(job.config.train.batch_size, len(sizes)) * sizes.mean()
    budget = job.config.trainer.tokens_per_pack or LARGEST_PACK[device]
    tokens = max(sizes.max(), min(budget, batch))

    def role(source: Located, trains: bool) -> dict[str, int]:
        with torch.device("meta"):
            model = skeleton(source, precision)
        needs = estimate_token_bytes(model, width)
        if trains:
            lora.adapt(model, source, job.config.model.lora)
            weights = sum(state_bytes(model, job.config.trainer, width))
        else:
            weights = width * model.num_parameters()
        keeps = trains and not job.config.trainer.recompute
        return {
            "weights": weights,
            "activations": int(tokens * (needs.kept if keeps else needs.recomputed)),
        }

    roles = {"trainer": role(job.policy, trains=True)}
    if job.reference:
        roles["reference"] = role(job.reference, trains=False)
    if job.generation:
        roles["generator"] = role(job.policy, trains=False)
    return roles
