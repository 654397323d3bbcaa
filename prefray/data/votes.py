"""Find the pairs that are votes on the same two replies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Indices
from prefray.data.pairset import PairSet


class Votes(NamedTuple):
    """Each array has a value for each pair."""

    groups: Indices
    """Pairs with the same prompt and replies, in either order, share a number."""
    first: NDArray[np.bool_]
    """The first pair of its group."""
    leanings: Indices
    """1 or -1, by which of the group's replies won; 0 for a tie."""
    disputed: NDArray[np.bool_]
    """Its group has votes for both replies."""


def votes(pairs: PairSet) -> Votes:
    prompt, chosen, rejected = (
        pairs.column(f"{part}_key") for part in ("prompt", "chosen", "rejected")
    )
    keys = np.stack([prompt, np.minimum(chosen, rejected), np.maximum(chosen, rejected)], axis=1)
    _, firsts, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    leanings = np.where(chosen < rejected, 1, -1) * (pairs.column("label") != 0.5)
    disputed = np.isin(groups, groups[leanings > 0]) & np.isin(groups, groups[leanings < 0])
    return Votes(groups, firsts[groups] == np.arange(len(pairs)), leanings, disputed)
