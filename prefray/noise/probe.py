"""The second opinion: a ridge regression of the labels on a frozen model's pooled hidden states.

A pair's features are its chosen reply's state less its rejected one's, and its target is 1, or
less for a soft label. Every margin here is held out: no label of the pair's unit went into it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats, Indices

type Features = NDArray[np.float32]
PENALTIES = np.geomspace(1e-3, 1e2, 11)
"""As multiples of the number of features, each of which is scaled to a mean square of 1."""
CHUNK_PAIRS = 4096
"""How many pairs' features are in memory at once."""
FITTED_PAIRS = 32
"""Of one unit. The cost of leaving a unit out grows with the cube of this."""
TUNING_PAIRS = 8192
"""About as many as are used to choose the penalty."""
ONLINE_MEMORY = 6144
"""The number of later pairs after which an online pair has lost most of its weight."""


class Moments(NamedTuple):
    """All that a ridge regression needs of its examples."""

    gram: Floats
    products: Floats
    examples: float

    @classmethod
    def of(cls, features: Features, targets: Floats) -> "Moments":
        return cls((features.T @ features).astype(float), targets @ features, len(targets))

    def plus(self, other: "Moments", kept: float = 1.0) -> "Moments":
        return Moments(*(kept * own + new for own, new in zip(self, other, strict=True)))  # type: ignore[operator,arg-type]


class Ridge:
    """The fits at every penalty, from one eigendecomposition."""

    def __init__(self, moments: Moments) -> None:
        spreads = np.sqrt(moments.gram.diagonal() / moments.examples)
        scales = np.divide(1, spreads, where=spreads > 0, out=np.zeros_like(spreads))
        values, vectors = np.linalg.eigh(moments.gram * scales * scales[:, None])
        self.basis = (scales[:, None] * vectors).astype(np.float32)
        self.inverses = 1 / (values.clip(0) + len(values) * PENALTIES[:, None])
        self.solutions = self.inverses * (moments.products @ self.basis)
        """Like `inverses`, it has a row for each penalty, and is in the terms of `basis`."""


def held_out_margins(
    features: Callable[[Indices], Features], targets: Floats, units: NDArray[Any], weights: Floats
) -> Floats:
    """Each pair's margin under the ridge that is fitted to all other units."""
    roots, chunks = np.sqrt(weights), list(unit_chunks(units))

    def weighed(pairs: Indices) -> Features:
        return features(pairs.ravel()) * roots[pairs.ravel(), None].astype(np.float32)

    moments = None
    for pairs in (chunk[:, :FITTED_PAIRS].ravel() for chunk in chunks):
        more = Moments.of(weighed(pairs), (roots * targets)[pairs])
        moments = moments.plus(more) if moments else more
    assert moments
    ridge = Ridge(moments)

    def predictions(chunk: Indices, penalties: list[int]) -> Iterator[Floats]:
        rotated = (weighed(chunk) @ ridge.basis).reshape(*chunk.shape, -1).astype(float)
        for penalty in penalties:
            fit = ridge.inverses[penalty], ridge.solutions[penalty]
            yield left_out(rotated, roots[chunk] * targets[chunk], *fit) / roots[chunk]

    errors, share = np.zeros(len(PENALTIES)), TUNING_PAIRS / len(targets)
    for chunk in (chunk[: int(share * len(chunk)) + 1] for chunk in chunks):
        for penalty, found in enumerate(predictions(chunk, list(range(len(PENALTIES))))):
            errors[penalty] += np.sum(weights[chunk] * (found - targets[chunk]) ** 2)
    margins = np.zeros(len(targets))
    for chunk in chunks:
        margins[chunk] = next(predictions(chunk, [int(errors.argmin())]))
    return margins


def left_out(features: Floats, targets: Floats, inverse: Floats, solution: Floats) -> Floats:
    """By unit and pair: the prediction, less what the unit's own labels have added to it."""
    influence = (features * inverse) @ features[:, :FITTED_PAIRS].mT
    fitted = features @ solution
    rest = np.eye(influence.shape[2]) - influence[:, :FITTED_PAIRS]
    residuals = np.linalg.solve(rest, (targets - fitted)[:, :FITTED_PAIRS, None])
    return fitted - (influence @ residuals)[..., 0]


def unit_chunks(units: NDArray[Any]) -> Iterator[Indices]:
    """Tables of pairs, with a row for each unit. A unit's pairs are in a random order."""
    shuffled = np.random.default_rng(0).permutation(len(units))
    order = shuffled[np.argsort(units[shuffled], kind="stable")]
    _, starts, sizes = np.unique(units[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        table = order[starts[sizes == size, None] + np.arange(size)]
        yield from np.array_split(table, min(len(table), -(-table.size // CHUNK_PAIRS)))


class OnlineProbe:
    """Gives margins for new pairs from the pairs so far, at the penalty that has done best."""

    def __init__(self) -> None:
        self.moments: Moments | None = None
        self.weights: Features | None = None
        """A column for each penalty."""
        self.errors = np.zeros(len(PENALTIES))
        self.unfitted = 0
        """The pairs that have come since the last fit."""

    def margins(self, features: Features) -> Floats:
        if self.weights is None:
            return np.zeros(len(features))
        return (features @ self.weights[:, self.errors.argmin()]).astype(float)

    def add(self, features: Features, targets: Floats) -> None:
        if not len(targets):
            return
        kept, more = np.exp(-len(targets) / ONLINE_MEMORY), Moments.of(features, targets)
        if self.weights is not None:
            squares = (features @ self.weights - targets[:, None]) ** 2
            self.errors = kept * self.errors + squares.sum(0)
        self.moments = self.moments.plus(more, kept) if self.moments else more
        self.unfitted += len(targets)

    def refit(self) -> None:
        """A fit takes up to seconds, so it waits until a fair share of the pairs is new."""
        if self.moments and self.unfitted >= self.moments.examples / 4:
            ridge, self.unfitted = Ridge(self.moments), 0
            self.weights = (ridge.basis @ ridge.solutions.T).astype(np.float32)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"moments": self.moments and self.moments._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, moments=state["moments"] and Moments(**state["moments"]))
