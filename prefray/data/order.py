"""Order pairs into batches. The order depends on the seed and the data alone."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from prefray.config import DataSource, TrainConfig
from prefray.data.groups import Indices
from prefray.data.pairset import PairSet
from prefray.errors import PrefrayError


class Mixture:
    """Draws each epoch's items from their sources, by the sources' weights."""

    def __init__(
        self, origins: Indices, sources: Sequence[DataSource], seed: int, shuffle: bool
    ) -> None:
        """`origins` has the index of each item's source."""
        self.seed, self.shuffle = seed, shuffle
        self.pools = [np.arange(len(origins))]
        self.quotas = [len(origins)]
        if weights := [source.weight for source in sources if source.weight]:
            self.pools = [np.flatnonzero(origins == index) for index in range(len(weights))]
            self.quotas = apportion(len(origins), weights)
            for source, pool, quota in zip(sources, self.pools, self.quotas, strict=True):
                if not len(pool):
                    raise PrefrayError(f"{source.path} has a weight, and no pair to train on")
                if not quota:
                    raise PrefrayError(f"the weight of {source.path} is too small to draw a pair")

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


class Order:
    """Says which pairs each update trains on."""

    def __init__(self, mixture: Mixture, edges: Indices, size: int, train: TrainConfig) -> None:
        """A batch has `size` of the mixture's items. Item i is pairs `edges[i]:edges[i + 1]`."""
        self.mixture, self.edges, self.size = mixture, edges, size
        items = len(edges) - 1
        self.pairs_per_batch = round(size * int(edges[-1]) / items)
        self.steps_per_epoch = -(-items // size)
        limits = [train.max_steps, train.epochs and train.epochs * self.steps_per_epoch]
        self.steps = min(filter(None, limits))

    def __iter__(self) -> Iterator[Indices]:
        epochs = map(self.batches, map(self.mixture.epoch, itertools.count()))
        return itertools.islice(itertools.chain.from_iterable(epochs), self.steps)

    def batches(self, items: Indices) -> list[Indices]:
        counts = np.diff(self.edges)[items]
        starts = np.cumsum(counts) - counts
        pairs = np.repeat(self.edges[items] - starts, counts) + np.arange(counts.sum())
        return np.split(pairs, starts[self.size :: self.size])


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * total).astype(int)
    return np.diff(edges).tolist()


def row_edges(pairs: PairSet) -> Indices:
    """Where each row's pairs start, and where the last row's end."""
    return np.flatnonzero(np.diff(pairs.column("row"), prepend=-1, append=-1))


def by_rows(pairs: PairSet, count: int) -> list[Indices]:
    """All pairs in their order, in batches of whole rows, so that no reply is scored twice."""
    return np.split(np.arange(len(pairs)), row_edges(pairs)[count:-1:count])
