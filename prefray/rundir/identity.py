"""What makes a run the same run, so that it may resume."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prefray.config import Config, load_config
from prefray.config.names import flat
from prefray.data.digest import name_of, text_digest
from prefray.data.groups import Ids
from prefray.data.pairset import PairSet
from prefray.data.table import TokenTable
from prefray.errors.redact import redact_tree
from prefray.losses import LossFunction
from prefray.rollout.judges.factory import is_judge_of_format_1
from prefray.rundir.record import CONTENTS, Record
from prefray.spec.run import RunSpec

HARMLESS = (
    *("output", "cache_dir", "trackers", "checkpoint.*", "cluster.*", "eval.*"),
    *("*.workers", "*.cpus", "*.gpus", "*.labels.*", "*.accelerator"),
    *("trainer.tokens_per_pack", "trainer.recompute", "trainer.offload", "trainer.compile"),
    *("online.tensor_parallel", "online.gpu_memory", "online.eval_prompts"),
    # These count by their content, under `contents`.
    *("model.name", "*.revision", "model.trust_remote_code", "reference.name"),
    *("data.train", "data.eval", "data.max_skipped", "online.offline_data", "online.judge.*"),
    *("model.chat_template", "data.date", "data.corrections", "data.columns.id"),
)
LENGTH = ("train.epochs", "train.max_steps")


def contents(spec: RunSpec, loss: LossFunction | None = None) -> dict[str, Any]:
    """Digests of what the config only points to."""
    template = spec.config.model.chat_template and text_digest(spec.models.tokenizer.chat_template)
    return {
        "command": "train",
        "model": spec.models.policy.digest,
        "reference": spec.models.reference and spec.models.reference.digest,
        "chat_template": template,
        "train": {"pairs": len(spec.train), "digest": digest(spec.train)},
        "shares": spec.order.mixture.quotas[1:] and spec.order.mixture.quotas,
        "eval": spec.eval and {"pairs": len(spec.eval), "digest": digest(spec.eval)},
        **spec.digests,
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
    config, models = spec.config, {"model": spec.models.policy}
    if spec.models.reference and config.reference.name:
        models["reference"] = spec.models.reference
    commits = {key: (model.adapter or model).commit for key, model in models.items()}
    return load_config(config, [f"{key}.revision={at}" for key, at in commits.items() if at])


def as_before(config: Config, before: Config) -> Config:
    """A resumed run keeps its commits and its date, though the hub and the day have moved on,
    and the defaults that it began with."""
    kept = [f"data.date={before.data.date}"] if before.data.date and not config.data.date else []
    # A run that starts again with LoRA, say, needs the rate that goes with that.
    new_kind, old_kind = ((own.kind, bool(own.model.lora)) for own in (config, before))
    if config.train.learning_rate is None and new_kind == old_kind:
        kept.append(f"train.learning_rate={before.train.learning_rate}")
    if config.data.eval_share == "auto" and not config.data.eval:
        kept.append(f"data.eval_share={before.data.eval_share}")
    for key in ("model", "reference"):
        new, old = getattr(config, key), getattr(before, key)
        if old.revision and new.name == old.name and not new.revision:
            kept.append(f"{key}.revision={old.revision}")
    return load_config(config, kept)


def digest(pairs: PairSet) -> str:
    """Of the tokens laid out pair by pair, as format 1 stored them, so its runs still resume."""
    hashed = xxhash.xxh3_64(pairs.numbers.tobytes())
    for name in ("ids", "unscored"):
        for chunk in map(TokenTable, map(pa.table, pairs.table.lines.to_batches())):
            for values in pair_by_pair(chunk, name):
                hashed.update(values)
    for name in ("row", "prompt_length", "chosen_length", "label", "weight"):
        hashed.update(pairs.column(name).astype(np.float64).tobytes())
    hashed.update(repr(pairs.column("annotator").tolist()).encode())
    return hashed.hexdigest()


def pair_by_pair(table: TokenTable, name: str) -> Iterator[Ids]:
    """A field's values for each pair's parts. `unscored` counts through both replies."""
    values, parts = (
        pc.list_flatten(table.parts[name]).to_numpy(),
        table.part_numbers(table.usable()),
    )
    if not len(values):
        return
    edges = np.append(0, np.cumsum(pc.list_value_length(table.parts[name]).to_numpy()))
    starts, ends = edges[parts.ravel()], edges[parts.ravel() + 1]
    if name == "ids":  # Parts that follow each other in the table are taken together.
        gaps = np.flatnonzero(starts[1:] != ends[:-1])
        starts, ends = starts[np.append(0, gaps + 1)], ends[np.append(gaps, -1)]
        yield from (values[start:end] for start, end in zip(starts, ends, strict=True))
    else:
        shifts = np.outer(
            table.parts["length"].to_numpy()[parts[:, 1]], np.array([0, 0, 1], np.int32)
        ).ravel()
        yield from (values[starts[i] : ends[i]] + shifts[i] for i in np.flatnonzero(ends > starts))


def differences(before: Config, now: Config) -> list[str]:
    old, new = (dict(flat(redact_tree(config.model_dump()))) for config in (before, now))
    harmless = (*HARMLESS, *LENGTH) if now.train.is_open_ended else HARMLESS
    return [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and not any(fnmatch(key, free) for free in harmless)
    ]
