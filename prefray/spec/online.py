"""How an online run fills a batch: with prompts to generate from, and any offline pairs."""

import itertools
from collections.abc import Iterator

from prefray.config.online import OnlineConfig
from prefray.data.digest import text_digest
from prefray.data.groups import Batch
from prefray.data.order import Mixture
from prefray.data.pairset import PairSet
from prefray.errors import PrefrayError
from prefray.spec.data import DataReader, among


class OfflineShare:
    """Gives every step the same number of offline pairs, pass after pass."""

    def __init__(
        self,
        reader: DataReader,
        config: OnlineConfig,
        held_out: PairSet | None,
        batch_size: int,
        seed: int,
    ) -> None:
        sources = config.offline_data or reader.config.train
        rows = None if config.offline_data else reader.rows["train"]
        pairs, self.report = reader.checked(reader.preparer(None).read(sources, "train", rows))
        self.pairs = pairs.where(~among(pairs, held_out)) if held_out else pairs
        if not self.pairs:
            raise PrefrayError("every offline pair has a prompt that is held out for evaluation")
        self.mixture = Mixture(self.pairs.column("source"), sources, seed, reader.config.shuffle)
        self.count = offline_count(config, batch_size)
        columns = ("prompt_key", "chosen_key", "rejected_key", "label", "weight")
        self.digest = text_digest(*(self.pairs.column(name).tobytes() for name in columns))

    def after(self, step: int) -> Iterator[Batch]:
        epoch, skipped = divmod(step * self.count, len(self.pairs))
        passes = map(self.mixture.epoch, itertools.count(epoch))
        indices = itertools.islice(itertools.chain.from_iterable(passes), skipped, None)
        while True:
            yield self.pairs.batch(itertools.islice(indices, self.count))


def offline_count(config: OnlineConfig, batch_size: int) -> int:
    return max(1, round(config.offline_share * batch_size)) if config.offline_share else 0


def prompts_per_batch(config: OnlineConfig, batch_size: int) -> int:
    """`train.batch_size` counts pairs, offline ones too."""
    offline, each = offline_count(config, batch_size), config.pairs_per_prompt
    if batch_size < offline + each:
        raise PrefrayError(
            f"train.batch_size is {batch_size}, too small for a prompt: one gives {each} pairs,"
            f" and {offline} are offline"
        )
    return (batch_size - offline) // each


def rows_digest(prompts: PairSet) -> str:
    """Of the rows whole, since a judge may read any column."""
    chunks = (text_digest(chunk.to_pylist()) for chunk in prompts.table.lines["record"].chunks)
    return text_digest(prompts.numbers.tobytes(), *chunks)
