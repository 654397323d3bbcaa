"""What is known of each label without a model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from prefray.data.groups import Batch, Floats, Indices
from prefray.data.pairs import pairs_in
from prefray.data.pairset import PairSet
from prefray.data.votes import votes

SURE = 0.9
"""A judge that gives chances has cast a vote when it is this sure."""
MOST_ANNOTATORS = 1000
REPLIES = ("chosen_key", "rejected_key")
MOST_REPLIES = 16
"""A prompt with more rows and replies than this is a template, such as "Write a review:"."""


@dataclass(frozen=True)
class Labels:
    """Each array has a value for each pair."""

    units: NDArray[np.uint64]
    """The pairs that are held out together: those of one prompt, or the repeats of one pair."""
    independence: Floats
    """What it counts for as evidence. All the pairs of K replies together count as K - 1."""
    single: NDArray[np.bool_]
    """The label is one vote for one reply: no tie, and no average."""
    disputed: NDArray[np.bool_]
    sides: NDArray[np.int8]
    """1 where the winner is the longer reply, -1 where the shorter, and else 0."""
    annotators: NDArray[np.int32]
    """Places in `annotator_names`, or -1."""

    @classmethod
    def of(cls, pairs: PairSet) -> Self:
        found, label, prompts = votes(pairs), pairs.column("label"), pairs.column("prompt_key")
        column = pairs.arrow("annotator")
        places = pc.index_in(column, pa.array(annotator_names(pairs), pa.string()))
        annotators = places.fill_null(-1).to_numpy()
        gaps = pairs.column("chosen_length") - pairs.column("rejected_length")
        replies, rows = (distinct(pairs, prompts, *names) for names in (REPLIES, ["row"]))
        is_template = np.minimum(replies, rows) > MOST_REPLIES
        units = np.where(is_template, found.groups.astype(np.uint64), prompts)
        _, places, sizes = np.unique(units, return_inverse=True, return_counts=True)
        return cls(
            units,
            ((distinct(pairs, units, *REPLIES) - 1) / sizes[places]).clip(1 / sizes[places], 1),
            (label == 1) | (column.is_valid().to_numpy() & (label > 0.5)),
            found.disputed,
            (np.sign(gaps) * (label > 0.5)).astype(np.int8),
            annotators,
        )

    @classmethod
    def of_generated(cls, batch: Batch) -> Self:
        """A prompt comes back with new replies, which are judged anew: each pair is a unit."""
        pairs = pairs_in(batch)
        units = [
            xxhash.xxh3_64_intdigest(
                b"|".join([pair.prompt.tobytes(), *sorted(r.ids.tobytes() for r in pair.replies)])
            )
            for pair in pairs
        ]
        label = batch.labels
        gaps = [len(pair.chosen.ids) - len(pair.rejected.ids) for pair in pairs]
        return cls(
            np.array(units, np.uint64),
            np.ones(len(pairs)),
            label >= SURE,
            np.zeros(len(pairs), bool),
            (np.sign(gaps) * (label > 0.5)).astype(np.int8),
            np.full(len(pairs), -1, np.int32),
        )

    def __getitem__(self, which: Indices | NDArray[np.bool_]) -> Self:
        return type(self)(**{name: values[which] for name, values in vars(self).items()})


def annotator_names(pairs: PairSet) -> list[str]:
    """Those with the most votes. Any others are pooled."""
    counted = pairs.arrow("annotator").drop_null().value_counts()
    busiest = np.argsort(-counted.field("counts").to_numpy(), kind="stable")[:MOST_ANNOTATORS]
    return sorted(counted.field("values").take(busiest).to_pylist())


def distinct(pairs: PairSet, owners: NDArray[np.uint64], *columns: str) -> Indices:
    """For each pair: how many different values the pairs of its owner have in these columns."""
    places = np.unique(owners, return_inverse=True)[1]
    values = np.concatenate([pairs.column(name) for name in columns]).astype(np.uint64)
    repeated = np.tile(places, len(columns))
    # Adding the owner's number to a spread-out value makes one key of the two.
    keys = values * np.uint64(0x9E3779B97F4A7C15) + repeated.astype(np.uint64)
    return np.bincount(repeated[np.unique(keys, return_index=True)[1]])[places]
