"""What makes a run the same run, so that it may resume."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

import numpy as np
import xxhash

from prefray.config import Config, load_config
from prefray.data.digest import code_digest, name_of
from prefray.data.pairset import PairSet
from prefray.driver.job import Job
from prefray.losses import LossFunction

HARMLESS = (
    *("output", "cache_dir", "trackers", "checkpoint.*", "cluster.*", "eval.*"),
    *("*.workers", "*.cpus", "*.gpus", "*.labels.*", "*.accelerator"),
    *("trainer.tokens_per_pack", "trainer.recompute", "trainer.offload"),
    *("online.tensor_parallel", "online.gpu_memory", "online.eval_prompts"),
    # These count by their content, under `contents`.
    *("model.name", "*.revision", "model.trust_remote_code", "reference.name"),
    *("data.train", "data.eval", "data.max_skipped", "online.offline_data", "online.judge.*"),
)
LOSS_CODE = "the custom loss's code"
LENGTH = ("train.epochs", "train.max_steps")


def contents(job: Job, loss: LossFunction | None = None) -> dict[str, Any]:
    """Digests of what the config only points to."""
    models = {"the model's weights": job.policy, "the reference's weights": job.reference}
    return {
        "the command": "train",
        **{name: model and model.digest for name, model in models.items()},
        "the training data": f"{len(job.train)} pairs, {digest(job.train)}",
        "the sources' shares": job.order.quotas[1:] and job.order.quotas,
        "the evaluation data": job.eval and f"{len(job.eval)} pairs, {digest(job.eval)}",
        **job.digests,
        "the custom loss": loss and name_of(loss),
        LOSS_CODE: loss and code_digest(loss),
    }


def with_commits(job: Job) -> Config:
    """The config, with each model from the hub fixed at the commit that the run uses."""
    config, models = job.config, {"model": job.policy}
    if job.reference and config.reference.name:
        models["reference"] = job.reference
    commits = {key: (model.adapter or model).commit for key, model in models.items()}
    return load_config(config, [f"{key}.revision={at}" for key, at in commits.items() if at])


def as_before(config: Config, before: Config) -> Config:
    """A resumed run keeps its commits, though the hub may have moved on."""
    kept = []
    for key in ("model", "reference"):
        new, old = getattr(config, key), getattr(before, key)
        if old.revision and new.name == old.name and not new.revision:
            kept.append(f"{key}.revision={old.revision}")
    return load_config(config, kept)


def digest(pairs: PairSet) -> str:
    hashed = xxhash.xxh3_64(pairs.lines.tobytes())
    for name in ("ids", "unscored"):
        for chunk in pairs.table[name].chunks:
            hashed.update(chunk.flatten().to_numpy())
    for name in ("row", "prompt_length", "chosen_length", "label", "weight"):
        hashed.update(pairs.column(name).astype(np.float64).tobytes())
    if "annotator" in pairs.table.column_names:
        hashed.update(repr(pairs.column("annotator").tolist()).encode())
    return hashed.hexdigest()


def differences(before: Config, now: Config) -> list[str]:
    old, new = dict(flat(before.model_dump())), dict(flat(now.model_dump()))
    harmless = (*HARMLESS, *LENGTH) if now.train.is_open_ended else HARMLESS
    return [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and not any(fnmatch(key, free) for free in harmless)
    ]


def flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
