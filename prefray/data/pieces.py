"""Cut pairs from a group's tokens, so that pairs with a prompt or reply in common share it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Ids, Reply, shared_length
from prefray.data.preference import Unusable


@dataclass(frozen=True, eq=False)
class Piece:
    """The tokens of a prompt or of a reply, and whether they were cut to length."""

    ids: Ids
    scored: NDArray[np.bool_]
    cut: bool = False
    shortened: dict[int, "Piece"] = field(default_factory=dict, repr=False)

    @classmethod
    def of_prompt(cls, ids: Ids, cut: bool) -> "Piece":
        return cls(ids, np.ones(len(ids), bool), cut)

    @cached_property
    def content(self) -> bytes:
        return self.ids.tobytes()

    @cached_property
    def is_scored(self) -> bool:
        return bool(self.scored.any())

    def within(self, room: int) -> "Piece":
        if len(self.ids) <= room:
            return self
        if room not in self.shortened:
            self.shortened[room] = Piece(self.ids[:room], self.scored[:room], cut=True)
        return self.shortened[room]


NO_REPLY = Piece(np.zeros(0, np.int32), np.zeros(0, bool))


class Tokenised(NamedTuple):
    """A pair as tokens. A single reply has `NO_REPLY` as its rejected one."""

    prompt: Piece
    chosen: Piece
    rejected: Piece
    remarks: tuple[str, ...] = ()

    @property
    def longest(self) -> int:
        return max(len(self.chosen.ids), len(self.rejected.ids))

    def within(self, max_length: int) -> "Tokenised | Unusable":
        """With the replies' ends cut off where they do not fit."""
        room = max_length - len(self.prompt.ids)
        if self.longest <= room:
            return self
        if room < 1:
            return Unusable("prompt too long")
        chosen, rejected = self.chosen.within(room), self.rejected.within(room)
        if chosen.content == rejected.content:
            return Unusable("identical after cutting")
        if not (chosen.is_scored and (rejected.is_scored or rejected is NO_REPLY)):
            return Unusable("no scored token after cutting")
        return self._replace(chosen=chosen, rejected=rejected)


class EncodedGroup:
    """A prompt's tokens, and those of the prompt with each reply, as the model would meet them."""

    def __init__(
        self,
        prompt: Ids,
        wholes: list[Reply],
        as_context: Callable[[Ids], Piece],
        remarks: tuple[str, ...],
    ) -> None:
        self.wholes, self.remarks = wholes, remarks
        self.ends = [shared_length(prompt, whole.ids) for whole in wholes]
        self.contexts = {end: as_context(prompt[:end]) for end in set(self.ends)}
        self.replies: dict[tuple[int, int], Piece] = {}

    def reply(self, index: int, start: int) -> Piece:
        if (index, start) not in self.replies:
            whole = self.wholes[index]
            self.replies[index, start] = Piece(whole.ids[start:], whole.scored[start:])
        return self.replies[index, start]

    def pair(self, *indices: int) -> Tokenised | Unusable:
        """Of two replies or one. The context ends where any first changes a token of the prompt."""
        end = min(self.ends[index] for index in indices)
        replies = [self.reply(index, end) for index in indices]
        if not all(reply.is_scored for reply in replies):
            all_scored = all(self.wholes[index].scored.all() for index in indices)
            return Unusable("empty reply" if all_scored else "no scored token")
        chosen, rejected, *_ = *replies, NO_REPLY
        if chosen.content == rejected.content:
            return Unusable("identical replies")
        return Tokenised(self.contexts[end], chosen, rejected, self.remarks)
