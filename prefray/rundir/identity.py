"""What makes a run the same run, so that it may resume."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

import numpy as np
import xxhash

from prefray.config import Config, load_config
from prefray.data.digest import name_of, text_digest
from prefray.data.pairset import PairSet
from prefray.errors.redact import redact_tree
from prefray.losses import LossFunction
from prefray.rollout.judges.factory import is_judge_of_format_1
from prefray.rundir.record import CONTENTS, Record, by_key
from prefray.spec.run import RunSpec

HARMLESS = (
    *("output", "cache_dir", "trackers", "checkpoint.*", "cluster.*", "eval.*"),
    *("*.workers", "*.cpus", "*.gpus", "*.labels.*", "*.accelerator"),
    *("trainer.tokens_per_pack", "trainer.recompute", "trainer.offload"),
    *("online.tensor_parallel", "online.gpu_memory", "online.eval_prompts"),
    # These count by their content, under `contents`.
    *("model.name", "*.revision", "model.trust_remote_code", "reference.name"),
    *("data.train", "data.eval", "data.max_skipped", "online.offline_data", "online.judge.*"),
    *("model.chat_template", "data.date"),
)
LENGTH = ("train.epochs", "train.max_steps")


def contents(spec: RunSpec, loss: LossFunction | None = None) -> dict[str, Any]:
    """Digests of what the config only points to."""
    template = spec.config.model.chat_template and text_digest(spec.tokenizer.chat_template)
    return {
        "command": "train",
        "model": spec.policy.digest,
        "reference": spec.reference and spec.reference.digest,
        "chat_template": template,
        "train": {"pairs": len(spec.train), "digest": digest(spec.train)},
        "shares": spec.order.quotas[1:] and spec.order.quotas,
        "eval": spec.eval and {"pairs": len(spec.eval), "digest": digest(spec.eval)},
        **by_key(spec.digests),
        "loss": loss and name_of(loss),
    }


def changed_contents(before: Record, spec: RunSpec, found: dict[str, Any]) -> dict[str, str]:
    """For each entry that differs from the record's, the difference in words."""
    old, online, online_before = dict(before.contents), spec.config.online, before.config.online
    if before.format == 1 and online and online_before:
        digest = old.get("judge")
        if is_judge_of_format_1(online.judge, online_before.judge, digest):
            old["judge"] = found.get("judge")

    def shown(value: Any) -> str:
        return f"{value['pairs']} pairs, {value['digest']}" if isinstance(value, dict) else value

    return {
        key: f"{CONTENTS.get(key, key)} changed, from {shown(old.get(key))} to {shown(now)}"
        for key, now in found.items()
        if old.get(key) != now
    }


def with_commits(spec: RunSpec) -> Config:
    """The config, with each model from the hub fixed at the commit that the run uses."""
    config, models = spec.config, {"model": spec.policy}
    if spec.reference and config.reference.name:
        models["reference"] = spec.reference
    commits = {key: (model.adapter or model).commit for key, model in models.items()}
    return load_config(config, [f"{key}.revision={at}" for key, at in commits.items() if at])


def as_before(config: Config, before: Config) -> Config:
    """A resumed run keeps its commits and its date, though the hub and the day have moved on."""
    kept = [f"data.date={before.data.date}"] if before.data.date and not config.data.date else []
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
    old, new = (dict(flat(redact_tree(config.model_dump()))) for config in (before, now))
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
