"""Everything that can be read and checked before Ray starts or any weights load."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from prefray.config import Config
from prefray.data.account import account, refuse_losses
from prefray.data.order import Order
from prefray.data.pairset import PairSet
from prefray.data.prepare import Preparer, split_by_prompt
from prefray.data.prompts import PromptPreparer
from prefray.errors import PrefrayError
from prefray.model.source import ModelSource
from prefray.rollout.judges.function import JudgeFunction
from prefray.spec.generation import GenerationSpec, counting_prompts, prepare_generation
from prefray.spec.models import (
    length_limit,
    locate_policy,
    locate_reference,
    policy_tokenizer,
    positions,
    refuse_other_vocabulary,
)


@dataclass(frozen=True)
class RunSpec:
    """A run's config with its models and its data."""

    config: Config
    policy: ModelSource
    reference: ModelSource | None
    tokenizer: PreTrainedTokenizerBase
    train: PairSet
    """For an online run, its prompts: pairs whose replies are empty."""
    eval: PairSet | None
    order: Order
    report: dict[str, Any]
    """The account of the data, as `check --json` and summary.json give it."""
    generation: GenerationSpec | None = None

    @property
    def offline_share(self) -> PairSet | None:
        """The pairs that an online run mixes into its batches."""
        return (
            self.generation.offline.pairs if self.generation and self.generation.offline else None
        )

    @property
    def cache(self) -> Path | None:
        return cache_folder(self.config)

    @property
    def steps(self) -> int:
        return self.order.steps

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    @property
    def digests(self) -> dict[str, str]:
        """Of any data besides `train` and `eval`, by a name for the message that it has changed."""
        return self.generation.digests if self.generation else {}

    @property
    def longest_pair(self) -> int:
        """The most tokens of a prompt with all the replies that are trained on."""
        sizes = [
            int(pairs.tokens().max()) for pairs in filter(None, [self.train, self.offline_share])
        ]
        if self.generation and (online := self.config.online):
            replies = online.samples if online.pairs == "all" else 2
            row = self.generation.longest_row
            sizes.append(row + (replies - 1) * min(row, online.max_new_tokens))
        return max(sizes)

    @cached_property
    def longest_row(self) -> int:
        """The most tokens of a prompt with one reply."""
        read = max(
            int(np.max(pairs.column("prompt_length") + pairs.column(f"{side}_length")))
            for pairs in filter(None, [self.train, self.eval, self.offline_share])
            for side in ("chosen", "rejected")
        )
        return max(read, self.generation.longest_row if self.generation else 0)


def prepare_run(
    config: Config,
    train_data: Any = None,
    eval_data: Any = None,
    judge: JudgeFunction | None = None,
) -> RunSpec:
    """Rows from Python take the place of the config's sources."""
    given = {"train": train_data, "eval": eval_data}
    given = {k: list(rows) if isinstance(rows, Iterator) else rows for k, rows in given.items()}
    data = config.data.model_copy(update={k: [] for k, rows in given.items() if rows is not None})
    config = config.model_copy(update={"data": data})
    evaluates = bool(data.eval) or eval_data is not None
    if not data.train and train_data is None:
        raise PrefrayError("data.train is required")
    if config.eval.every and not (evaluates or data.eval_share):
        raise PrefrayError("eval.every has no effect without data.eval or data.eval_share")
    if eval_data is not None and data.eval_share:
        raise PrefrayError("data.eval_share has no effect when eval_data is given")
    if judge is not None and not config.generation:
        raise PrefrayError("judge= has no effect without the section online or eval.win_rate")

    policy = locate_policy(config)
    reference = locate_reference(config, policy)
    models = {policy, reference or policy}
    size = min(model.config().get_text_config().vocab_size for model in models)
    tokenizer = policy_tokenizer(config, policy)
    refuse_other_vocabulary(reference or policy, policy)
    max_length = length_limit(config, models)

    preparer = Preparer(data, tokenizer, max_length, cache_folder(config))
    if online := config.online:
        preparer = PromptPreparer(
            data, tokenizer, max_length, preparer.cache, online.max_new_tokens
        )

    def usable(purpose: str) -> tuple[PairSet, dict[str, Any]]:
        read = preparer.read(getattr(data, purpose), purpose, given[purpose])
        report = account(read, tokenizer)
        refuse_losses(report, data.max_skipped, model_limits=max_length in positions(models))
        if (largest := read.pairs.column("largest_id").max()) >= size:
            raise PrefrayError(f"the tokenizer gives the id {largest}; the model has only {size}")
        return read.pairs, report

    train, report = usable("train")
    held_out, report["eval"] = usable("eval") if evaluates else (None, None)
    if data.eval_share:
        train, held_out = split_by_prompt(train, data.eval_share, config.seed)
        if not held_out:
            raise PrefrayError("data.eval_share needs two prompts or more, and there is one")
    order = Order(train, counting_prompts(config))
    prompts = held_out.column("prompt_key") if held_out else np.zeros(0, np.uint64)
    report |= {
        "max_length": max_length,
        "train_pairs": len(train),
        "eval_pairs": len(prompts),
        "eval_overlap": int(np.isin(prompts, train.column("prompt_key")).sum()),
        "pairs_per_epoch": order.quotas,
    }
    generation = None
    if config.generation:
        generation, held_out = prepare_generation(
            config, policy, preparer, train, held_out, given, judge
        )
        report["offline"] = generation.offline and generation.offline.report
    report["unit"] = "prompts" if online else "pairs"
    return RunSpec(config, policy, reference, tokenizer, train, held_out, order, report, generation)


def cache_folder(config: Config) -> Path | None:
    return Path(config.cache_dir).expanduser() if config.cache_dir else None
