"""The reference's scores of a data set: from the cache, or computed ahead of the trainer."""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from prefray.data.groups import Batch, Group, Indices, Scores, States, select
from prefray.driver.reference_group import (
    PendingScores,
    ReadyScores,
    ReferenceGroup,
    TrainerAsReference,
)
from prefray.driver.score_cache import ScoreCache
from prefray.errors import explained
from prefray.model.objective import UNGUIDED, Guidance
from prefray.noise.probe import Features

BATCHES_AHEAD = 2
"""For each of the reference's actors."""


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
    features: Features | None = None
    """Of generated pairs, for the second opinion."""


class Examples(Protocol):
    """What the reference needs of a `PairSet`."""

    @property
    def parts(self) -> Indices: ...

    @property
    def replies(self) -> int: ...

    def batch(self, indices: Indices) -> Batch: ...


class PooledStates:
    """Each reply's pooled state, in a temporary file, so that they need not fit in memory."""

    def __init__(self, count: int) -> None:
        self.known = np.zeros(count, bool)
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it goes with this object)
        weakref.finalize(self, self.file.close)
        self.width = 0

    def put(self, slots: Indices, states: States) -> None:
        with explained(f"cannot write hidden states to {tempfile.gettempdir()}", OSError):
            for slot, state in zip(slots.tolist(), states, strict=True):
                os.pwrite(self.file.fileno(), state.tobytes(), slot * state.nbytes)
        self.known[slots], self.width = True, states.shape[1]

    def differences(self, slots: Indices) -> Features:
        values = np.memmap(self.file, np.float16, "r").reshape(-1, self.width)
        return values[slots[:, 0]].astype(np.float32) - values[slots[:, 1]]


class ReferenceScores:
    """Keeps a score for each reply of a set, as far as it is known. The others are NaN."""

    def __init__(
        self,
        pairs: Examples,
        order: Sequence[Indices],
        has_reference: bool = True,
        with_states: bool = False,
    ) -> None:
        """`order` has the batches that the run needs."""
        self.pairs, self.order, self.has_reference = pairs, order, has_reference
        self.slots = pairs.parts[:, 1 : 1 + pairs.replies]
        """For each pair, the indices in `scores` of its replies."""
        count = int(self.slots.max()) + 1
        self.scores = np.full(count, np.nan if has_reference else 0, np.float32)
        self.states = PooledStates(count) if with_states else None
        self.known = np.full(count, not (has_reference or with_states))
        self.needed = np.zeros(len(self.slots), bool)
        for indices in order:
            self.needed[indices] = True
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
        return not self.missing

    def read(self, indices: Indices) -> tuple[Batch, Indices]:
        """A batch, and the index in `scores` of each of its replies."""
        batch = self.pairs.batch(indices)
        slots = np.empty(len(batch.replies), np.int64)
        slots[batch.reply_numbers] = self.slots[indices]
        return batch, slots

    def unknown_batches(self) -> list[Indices]:
        """Those that are the first to use a reply that has no score."""
        found, seen = [], self.known.copy()
        for indices in self.order:
            if not seen[self.slots[indices]].all():
                found.append(indices)
                seen[self.slots[indices]] = True
        return found

    def look_up(self, cache: ScoreCache) -> None:
        """The replies that a batch is the first to use are all cached, or are all scored again.

        So their packs do not depend on the cache, and a run that starts over repeats itself. A
        resumed run goes by its checkpoint alone, as if it had never stopped.
        """
        seen = self.known.copy()
        for indices in self.unknown_batches() if cache.database and not self.looked_up else []:
            batch, slots = self.read(indices)
            new = np.flatnonzero(~seen[slots])
            groups, seen[slots] = select(batch.groups, new), True
            scores = cache.get(groups) if self.has_reference else np.zeros(len(new), np.float32)
            states = cache.get_states(groups) if self.states else []
            if np.isfinite(scores).all() and all(map(len, states)):
                self.put(slots[new], scores, np.array(states))
        self.looked_up = True

    def put(self, slots: Indices, scores: Scores, states: States) -> None:
        new = ~self.known[slots]
        self.scores[slots[new]], self.known[slots] = scores[new] if self.has_reference else 0, True
        if self.states:
            self.states.put(slots, states)

    def state_dict(self) -> dict[str, Any]:
        return {"logps": self.by_pair, "known": self.known[self.slots].all(1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run that has been made longer may have more pairs now."""
        known = state["known"][:, None] | np.isfinite(state["logps"])
        slots = self.slots[: len(known)][known]
        self.scores[slots], self.known[slots], self.looked_up = state["logps"][known], True, True


class ScoreRequest(NamedTuple):
    """Replies that the reference has been asked for, and where their scores go."""

    groups: list[Group]
    slots: Indices
    answer: PendingScores | ReadyScores


class Prefetcher:
    """Completes batches with reference scores, asking a few batches ahead for each missing one."""

    def __init__(
        self,
        group: ReferenceGroup | TrainerAsReference | None,
        cache: ScoreCache,
        take_turns: bool = False,
    ) -> None:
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
                (indices, batch, self.ask(scores, select(batch.groups, numbers), slots[numbers]))
            )
            while len(waiting) > BATCHES_AHEAD * (len(self.group.turns) if self.group else 0):
                yield self.collect(scores, *waiting.popleft())
        while waiting:
            yield self.collect(scores, *waiting.popleft())

    def ask(
        self, scores: ReferenceScores, groups: list[Group], slots: Indices
    ) -> ScoreRequest | None:
        if not groups:
            return None
        assert self.group
        answer = (
            self.group.read(groups, scores.has_reference)
            if scores.states
            else self.group.score(groups)
        )
        if self.take_turns:
            answer.result()
        return ScoreRequest(groups, slots, answer)

    def collect(
        self, scores: ReferenceScores, indices: Indices, batch: Batch, request: ScoreRequest | None
    ) -> ScoredBatch:
        if request:
            rows = request.answer.by_reply().reshape(len(request.slots), -1)
            found, states = rows[:, 0], rows[:, 1:].astype(np.float16)
            scores.put(request.slots, found, states)
            if scores.has_reference:
                self.cache.put(request.groups, found)
            if scores.states:
                self.cache.put_states(request.groups, states)
        return ScoredBatch(indices, batch, scores.scores[scores.slots[indices]])
