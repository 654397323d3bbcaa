"""What a job that generates has besides its pairs. Like the job, it is ready before Ray starts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prefray.config import Config
from prefray.data.order import Order
from prefray.data.pairs import Pair
from prefray.data.pairset import PairSet
from prefray.data.prompts import Prompt, prompt_at
from prefray.errors import PrefrayError
from prefray.online.judges.brief import Brief
from prefray.online.writer import Writer


class OfflineShare:
    """The same number of offline pairs for every step, pass after pass."""

    def __init__(self, pairs: PairSet, config: Config) -> None:
        assert config.online
        self.pairs, self.count = pairs, offline_count(config)
        sources = config.online.offline_data or config.data.train
        data = config.data.model_copy(update={"train": sources})
        self.order = Order(pairs, config.model_copy(update={"data": data}))

    def after(self, step: int) -> Iterator[list[Pair]]:
        epoch, skipped = divmod(step * self.count, len(self.pairs))
        passes = map(self.order.epoch, itertools.count(epoch))
        indices = itertools.islice(itertools.chain.from_iterable(passes), skipped, None)
        while True:
            yield self.pairs.take(itertools.islice(indices, self.count))


@dataclass(frozen=True)
class Generation:
    writer: Writer
    judge: Brief
    held_out: list[Prompt]
    """For the win rate."""
    offline: OfflineShare | None
    longest_prompt: int

    @property
    def longest_row(self) -> int:
        writer = self.writer
        return min(writer.max_length, self.longest_prompt + writer.config.max_new_tokens)


def offline_count(config: Config) -> int:
    share = config.online.offline_share if config.online else 0
    return max(1, round(share * config.train.batch_size)) if share else 0


def counting_prompts(config: Config) -> Config:
    """The config by which to order an online run's prompts: its batch size counts pairs."""
    if not (online := config.online):
        return config
    size, offline = config.train.batch_size, offline_count(config)
    if size < offline + online.pairs_per_prompt:
        raise PrefrayError(
            f"train.batch_size is {size}, and should be at least {offline + online.pairs_per_prompt}:"
            f" a prompt gives {online.pairs_per_prompt}, and {offline} are offline pairs"
        )
    prompts = (size - offline) // online.pairs_per_prompt
    return config.model_copy(
        update={"train": config.train.model_copy(update={"batch_size": prompts})}
    )


def distinct(prompts: PairSet, limit: int) -> list[Prompt]:
    """Each prompt once. If there are too many, some from all over the set."""
    firsts = np.sort(np.unique(prompts.column("prompt_key"), return_index=True)[1])
    places = np.linspace(0, len(firsts), min(limit, len(firsts)), endpoint=False).astype(int)
    return [prompt_at(prompts, index) for index in firsts[places]]
