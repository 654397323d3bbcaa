"""Order pairs into batches. The order depends on the seed and the data alone."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from prefray.config import Config
from prefray.data.pairset import Indices, PairSet
from prefray.errors import PrefrayError


class Order:
    """Which pairs each update trains on."""

    def __init__(self, pairs: PairSet, config: Config) -> None:
        self.seed, self.shuffle = config.seed, config.data.shuffle
        self.batch_size = config.train.batch_size
        self.steps_per_epoch = -(-len(pairs) // self.batch_size)
        epochs, max_steps = config.train.epochs, config.train.max_steps
        self.steps = min(filter(None, [max_steps, epochs and epochs * self.steps_per_epoch]))
        self.pools = [np.arange(len(pairs))]
        self.quotas = [len(pairs)]
        if weights := [source.weight for source in config.data.train if source.weight]:
            sources = pairs.column("source")
            self.pools = [np.flatnonzero(sources == index) for index in range(len(weights))]
            self.quotas = apportion(len(pairs), weights)
            for source, pool, quota in zip(config.data.train, self.pools, self.quotas, strict=True):
                if not len(pool):
                    raise PrefrayError(f"{source.path} has a weight, and no pair to train on")
                if not quota:
                    raise PrefrayError(f"the weight of {source.path} is too small to draw a pair")

    def __iter__(self) -> Iterator[Indices]:
        batches = (
            epoch[start : start + self.batch_size]
            for epoch in map(self.epoch, itertools.count())
            for start in range(0, len(epoch), self.batch_size)
        )
        return itertools.islice(batches, self.steps)

    def epoch(self, number: int) -> Indices:
        """Each source's quota, taken from where its last one ended, and spread evenly."""
        drawn = [self.draw(index, number) for index in range(len(self.pools))]
        places = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in drawn])
        return np.concatenate(drawn)[np.argsort(places, kind="stable")]

    def draw(self, source: int, epoch: int) -> Indices:
        pool, quota = self.pools[source], self.quotas[source]
        first, skip = divmod(epoch * quota, len(pool))
        passes = [
            np.random.default_rng([self.seed, source, first + n]).permutation(pool)
            if self.shuffle
            else pool
            for n in range(-(-(skip + quota) // len(pool)))
        ]
        return np.concatenate(passes)[skip : skip + quota]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * total).astype(int)
    return np.diff(edges).tolist()


def in_order(pairs: PairSet, batch_size: int) -> list[Indices]:
    return np.split(np.arange(len(pairs)), range(batch_size, len(pairs), batch_size))
