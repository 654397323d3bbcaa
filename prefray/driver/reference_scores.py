"""The reference's scores of a data set: from the cache, or computed ahead of the trainer."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prefray.data.groups import Batch, Group, Indices, Scores, select
from prefray.data.order import by_rows
from prefray.data.pairset import PairSet
from prefray.driver.reference_group import PendingScores, ReferenceGroup
from prefray.driver.score_cache import ScoreCache
from prefray.model.objective import UNGUIDED, Guidance

BATCHES_AHEAD = 2
"""For each of the reference's actors."""
LOOK_UP_ROWS = 256


@dataclass(frozen=True)
class ScoredBatch:
    """A batch that is ready for the trainer."""

    indices: Indices
    """Each pair's place in the training set, or -1 for one that was generated."""
    batch: Batch
    reference: Scores
    """A row for each example."""
    guidance: Guidance = UNGUIDED
    """For an objective that has no noise model to guide it."""


class ReferenceScores:
    """Keeps a score for each reply of a set, as far as it is known. The others are NaN."""

    def __init__(self, pairs: PairSet, has_reference: bool = True) -> None:
        self.pairs, self.slots = pairs, pairs.parts[:, 1 : 1 + pairs.replies]
        """For each pair, the indices in `scores` of its replies."""
        count = int(self.slots.max()) + 1
        self.scores = np.full(count, np.nan if has_reference else 0, np.float32)
        self.known = np.full(count, not has_reference)
        self.needed = np.zeros(len(pairs), bool)
        self.needed_replies = np.zeros(count, bool)
        self.looked_up = False

    @property
    def by_pair(self) -> Scores:
        return self.scores[self.slots]

    @property
    def missing(self) -> int:
        """How many of the pairs that the run needs lack a score."""
        return int(np.sum(self.needed & ~self.known[self.slots].all(1)))

    @property
    def is_complete(self) -> bool:
        return not (self.needed_replies & ~self.known).any()

    def read(self, indices: Indices) -> tuple[Batch, Indices]:
        """A batch, and the index in `scores` of each of its replies."""
        batch = self.pairs.batch(indices)
        slots = np.empty(len(batch.replies), np.int64)
        slots[batch.reply_numbers] = self.slots[indices]
        return batch, slots

    def look_up(self, batches: Sequence[Indices], cache: ScoreCache) -> None:
        """Note what these batches need, and take it from the cache where it is there."""
        for indices in batches:
            self.needed[indices] = True
        self.needed_replies[self.slots[self.needed]] = True
        # A resumed run goes by its checkpoint alone, as if it had never stopped.
        if cache.database and not self.looked_up:
            wanted = np.flatnonzero(self.needed)
            for indices in by_rows(self.pairs.where(self.needed), LOOK_UP_ROWS):
                batch, slots = self.read(wanted[indices])
                self.scores[slots] = cache.get(batch.groups)
            self.drop_partial(batches)
            self.known = np.isfinite(self.scores)
        self.looked_up = True

    def drop_partial(self, batches: Sequence[Indices]) -> None:
        """The replies that a batch is the first to use are all cached, or are all scored again.

        So their packs do not depend on the cache, and a run that starts over repeats itself.
        """
        seen = np.zeros(len(self.scores), bool)
        for indices in batches:
            slots = self.slots[indices]
            new, seen[slots] = slots[~seen[slots]], True
            if np.isnan(self.scores[new]).any():
                self.scores[new] = np.nan

    def state_dict(self) -> dict[str, Any]:
        return {"logps": self.by_pair, "known": self.known[self.slots].all(1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        known = state["known"][:, None] | np.isfinite(state["logps"])
        self.scores[self.slots[known]] = state["logps"][known]
        self.known[self.slots[known]], self.looked_up = True, True


class ScoreRequest(NamedTuple):
    """Replies that the reference has been asked for, and where their scores go."""

    groups: list[Group]
    slots: Indices
    answer: PendingScores


class Prefetcher:
    """Completes batches with reference scores, asking a few batches ahead for each missing one."""

    def __init__(self, group: ReferenceGroup | None, cache: ScoreCache, take_turns: bool) -> None:
        """Processes that share CPU cores slow each other down, so there they `take_turns`."""
        self.group, self.cache, self.take_turns = group, cache, take_turns

    def batches(self, scores: ReferenceScores, order: Iterable[Indices]) -> Iterator[ScoredBatch]:
        waiting: deque[tuple[Indices, Batch, ScoreRequest | None]] = deque()
        unasked = ~scores.known
        for indices in order:
            batch, slots = scores.read(indices)
            numbers = np.flatnonzero(unasked[slots])
            unasked[slots] = False
            waiting.append(
                (indices, batch, self.ask(select(batch.groups, numbers), slots[numbers]))
            )
            while len(waiting) > BATCHES_AHEAD * (len(self.group.turns) if self.group else 0):
                yield self.collect(scores, *waiting.popleft())
        while waiting:
            yield self.collect(scores, *waiting.popleft())

    def ask(self, groups: list[Group], slots: Indices) -> ScoreRequest | None:
        if not groups:
            return None
        assert self.group
        answer = self.group.score(groups)
        if self.take_turns:
            answer.result()
        return ScoreRequest(groups, slots, answer)

    def collect(
        self, scores: ReferenceScores, indices: Indices, batch: Batch, request: ScoreRequest | None
    ) -> ScoredBatch:
        if request:
            found, new = request.answer.by_reply(), ~scores.known[request.slots]
            scores.scores[request.slots[new]], scores.known[request.slots] = found[new], True
            self.cache.put(request.groups, found)
        return ScoredBatch(indices, batch, scores.scores[scores.slots[indices]])
