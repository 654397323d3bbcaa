"""What a job that generates has besides its pairs. Like the job, it is ready before Ray starts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefray.cluster.connect import has_cluster
from prefray.config import Config
from prefray.data.account import account, refuse_losses
from prefray.data.digest import text_digest
from prefray.data.order import Order
from prefray.data.pairs import Pair
from prefray.data.pairset import PairSet
from prefray.data.prepare import Input, Preparer
from prefray.data.prompts import Prompt, PromptPreparer, prompt_at
from prefray.data.recognise import PROMPTS_ALONE
from prefray.errors import PrefrayError
from prefray.model.source import ModelSource
from prefray.rollout.judges.factory import JudgeFactory, judge_digest, judge_factory
from prefray.rollout.judges.function import JudgeFunction
from prefray.rollout.requests import RequestBuilder
from prefray.workers.generator import choose_engine

JUDGE = "the judge"


class OfflineShare:
    """The same number of offline pairs for every step, pass after pass."""

    def __init__(
        self, read: Input, held_out: PairSet | None, config: Config, preparer: Preparer
    ) -> None:
        assert config.online
        self.report = account(read, preparer.tokeniser.tokenizer)
        refuse_losses(self.report, config.data.max_skipped)
        self.pairs = read.pairs.where(~among(read.pairs, held_out)) if held_out else read.pairs
        if not self.pairs:
            raise PrefrayError("every offline pair has a prompt that is held out for evaluation")
        sources = config.online.offline_data or config.data.train
        data = config.data.model_copy(update={"train": sources})
        self.order = Order(self.pairs, config.model_copy(update={"data": data}))
        self.count = offline_count(config)
        columns = ("prompt_key", "chosen_key", "rejected_key", "label", "weight")
        self.digest = text_digest(*(self.pairs.column(name).tobytes() for name in columns))

    def after(self, step: int) -> Iterator[list[Pair]]:
        epoch, skipped = divmod(step * self.count, len(self.pairs))
        passes = map(self.order.epoch, itertools.count(epoch))
        indices = itertools.islice(itertools.chain.from_iterable(passes), skipped, None)
        while True:
            yield self.pairs.take(itertools.islice(indices, self.count))


@dataclass(frozen=True)
class GenerationSpec:
    """What a job needs in order to generate and judge replies."""

    request_builder: RequestBuilder
    judge: JudgeFactory
    held_out: list[Prompt]
    """For the win rate."""
    offline: OfflineShare | None
    longest_prompt: int
    digests: dict[str, str]

    @property
    def longest_row(self) -> int:
        request_builder = self.request_builder
        return min(
            request_builder.max_length, self.longest_prompt + request_builder.config.max_new_tokens
        )


def prepare_generation(
    config: Config,
    policy: ModelSource,
    preparer: Preparer,
    train: PairSet,
    held_out: PairSet | None,
    given: dict[str, Any],
    judge: JudgeFunction | None,
) -> tuple[GenerationSpec, PairSet | None]:
    """Also returns the held-out pairs. An online run has read its data only as prompts so far."""
    settings, online, data = config.generation, config.online, config.data
    assert settings
    if not has_cluster():  # A cluster's nodes may have a vLLM that this machine lacks.
        choose_engine(settings)
    tokenizer, max_length = preparer.tokeniser.tokenizer, preparer.tokeniser.max_length
    common = (data, tokenizer, max_length, preparer.cache)

    def again(reader: Preparer) -> PairSet:
        purpose = "train" if data.eval_share else "eval"
        found = reader.read(getattr(data, purpose), purpose, given[purpose]).pairs
        return found.where(among(found, held_out))

    prompts, pairs, offline = held_out, held_out, None
    if not online:
        if not held_out:
            raise PrefrayError("eval.win_rate has no effect without data.eval or data.eval_share")
        prompts = again(PromptPreparer(*common, settings.max_new_tokens))
    elif held_out:
        has_replies = not all(form.startswith(PROMPTS_ALONE) for form in held_out.column("form"))
        pairs = again(Preparer(*common)) or None if has_replies else None
    if online and online.offline_share:
        rows = None if online.offline_data else given["train"]
        read = Preparer(*common).read(online.offline_data or data.train, "train", rows)
        offline = OfflineShare(read, held_out, config, preparer)

    sampler = distinct(prompts, settings.eval_prompts) if prompts else []
    longest = max([len(prompt.ids) for prompt in sampler], default=0)
    longest = max(longest, int(train.column("prompt_length").max()) if online else 0)
    request_builder = RequestBuilder(settings, policy, tokenizer, max_length, config.seed)
    backend, digests = judge_factory(settings.judge, judge), {}
    if online:
        digests = {
            JUDGE: judge_digest(settings.judge, judge),
            "the prompts' rows": rows_digest(train),
        }
        digests |= {"the held-out prompts": rows_digest(held_out)} if held_out else {}
        digests |= {"the offline pairs": offline.digest} if offline else {}
    return GenerationSpec(request_builder, backend, sampler, offline, longest, digests), pairs


def rows_digest(prompts: PairSet) -> str:
    """Of the rows whole, since a judge may read any column."""
    chunks = (text_digest(chunk.to_pylist()) for chunk in prompts.table["record"].chunks)
    return text_digest(prompts.lines.tobytes(), *chunks)


def among(pairs: PairSet, others: PairSet | None) -> Any:
    """Which of the pairs have a prompt that the others have."""
    return np.isin(pairs.column("prompt_key"), others.column("prompt_key") if others else [])


def distinct(prompts: PairSet, limit: int) -> list[Prompt]:
    """Each prompt once. If there are too many, some from all over the set."""
    firsts = np.sort(np.unique(prompts.column("prompt_key"), return_index=True)[1])
    places = np.linspace(0, len(firsts), min(limit, len(firsts)), endpoint=False).astype(int)
    return [prompt_at(prompts, index) for index in firsts[places]]


def offline_count(config: Config) -> int:
    share = config.online.offline_share if config.online else 0
    return max(1, round(share * config.train.batch_size)) if share else 0


def counting_prompts(config: Config) -> Config:
    """The config by which to order an online run's prompts, since its batch size counts pairs."""
    if not (online := config.online):
        return config
    size, offline, each = config.train.batch_size, offline_count(config), online.pairs_per_prompt
    if size < offline + each:
        raise PrefrayError(
            f"train.batch_size is {size}, too small for a prompt: one gives {each} pairs,"
            f" and {offline} are offline"
        )
    train = config.train.model_copy(update={"batch_size": (size - offline) // each})
    return config.model_copy(update={"train": train})
