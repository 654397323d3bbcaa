"""Collect margins that are held out because they come before their pairs are learned from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats
from prefray.noise.estimate import binned
from prefray.noise.findings import HeldOutVotes
from prefray.noise.labels import Labels

DECAY_PER_PAIR = 0.8 ** (1 / 32)


class Evidence:
    """Scales the margins of a model that keeps learning, and keeps them as votes."""

    def __init__(self, window: int | None = None) -> None:
        """With a `window`, older pairs are forgotten."""
        self.window = window
        self.squares = self.mass = 0.0
        self.sample = HeldOutVotes(
            np.zeros(0, np.uint8), np.zeros(0, np.int8), np.zeros(0, np.int32)
        )
        self.settled = 0
        """How much of the sample is in use. The rest has come since."""

    @property
    def scale(self) -> float:
        """The root mean square of the latest margins."""
        return float(np.sqrt(self.squares / self.mass)) if self.squares else 1.0

    @property
    def waiting(self) -> int:
        return len(self.sample.bins) - self.settled

    @property
    def in_use(self) -> HeldOutVotes:
        """Without the first third, which comes from a model that knew little."""
        return self.sample.part(slice(self.settled // 3, self.settled))

    def add(self, labels: Labels, margins: NDArray[Any]) -> Floats:
        """Returns the margins, scaled."""
        if len(margins):
            decay = DECAY_PER_PAIR ** len(margins)
            mean_square = np.square(margins, dtype=float).mean()
            self.squares = decay * self.squares + (1 - decay) * mean_square
            self.mass = decay * self.mass + (1 - decay)
        scaled: Floats = margins / self.scale
        votes = HeldOutVotes(binned(scaled), labels.sides, labels.annotators)
        self.sample = self.sample.joined(votes)
        return scaled

    def settle(self) -> None:
        self.sample = self.sample.part(slice(-self.window if self.window else 0, None))
        self.settled = len(self.sample.bins)

    def state_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("squares", "mass", "settled")}
        return plain | self.sample._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.squares, self.mass, self.settled = state["squares"], state["mass"], state["settled"]
        self.sample = HeldOutVotes(*(state[name] for name in HeldOutVotes._fields))
