"""What every engine takes and gives: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel

from prefray.data.groups import Ids, Reply
from prefray.model.export import Weights


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt for which an engine is to write replies."""

    prompt: Ids
    max_tokens: int
    seeds: Sequence[int]
    """One for each reply. It alone decides the draws, whatever else is in the batch."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A reply that an engine wrote."""

    ids: Ids
    logps: NDArray[np.float32]
    """The model's own, before the temperature and `top_p`, so the trainer should agree."""
    ended: bool
    """Whether the last id is an end marker. If not, the reply was cut."""

    @property
    def reply(self) -> Reply:
        return Reply(self.ids, np.ones(len(self.ids), bool))


@dataclass(frozen=True, slots=True)
class Sampling:
    """How an engine draws tokens, and which ones end a reply."""

    stops: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0


class Engine(ABC):
    """Samples replies from weights that can be replaced."""

    model: PreTrainedModel
    """Has the names by which `update` takes the weights."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """For each request, a reply for each of its seeds."""

    @abstractmethod
    def update(self, buckets: Iterable[Weights], version: int) -> None:
        """Replace every weight, or those of the adapter if the engine was started with one.

        A bucket is valid only until the next is asked for.
        """

    @abstractmethod
    def sleep(self) -> None:
        """Leave the device's memory to the trainer. The weights may be lost until an update."""
