"""Collect the margins that training gives for free: those taken before a pair is trained on."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.noise.estimate import binned
from prefray.noise.findings import HeldOutVotes
from prefray.noise.labels import Labels

DECAY_PER_PAIR = 0.8 ** (1 / 32)


def later_part(sample: HeldOutVotes) -> HeldOutVotes:
    """Without the first third, which comes from a model that knew little."""
    return sample.part(slice(len(sample.bins) // 3, None))


class Evidence:
    """Collects the margins of pairs that the policy has not yet been trained on."""

    def __init__(self, window: int | None = None) -> None:
        """With a `window`, older pairs are forgotten."""
        self.window = window
        self.seen: dict[int, None] = {}
        self.squares = self.mass = 0.0
        self.sample = HeldOutVotes(
            np.zeros(0, np.uint8), np.zeros(0, np.int8), np.zeros(0, np.int32)
        )
        self.settled = 0
        """How much of the sample is in use. The rest has come since."""

    @property
    def waiting(self) -> int:
        return len(self.sample.bins) - self.settled

    @property
    def in_use(self) -> HeldOutVotes:
        return later_part(self.sample.part(slice(self.settled)))

    def add(self, labels: Labels, margins: NDArray[np.float32]) -> None:
        fresh = np.zeros(len(margins), bool)
        for index, unit in enumerate(labels.units.tolist()):
            fresh[index] = unit not in self.seen
            self.seen[unit] = None
        fresh &= labels.single
        unseen = margins[fresh]
        if not unseen.any():
            return
        decay = DECAY_PER_PAIR ** len(unseen)
        self.squares = decay * self.squares + (1 - decay) * np.square(unseen, dtype=float).mean()
        self.mass = decay * self.mass + (1 - decay)
        bins = binned(unseen / np.sqrt(self.squares / self.mass))
        self.sample = self.sample.joined(
            HeldOutVotes(bins, labels.sides[fresh], labels.annotators[fresh])
        )

    def settle(self) -> None:
        if self.window:
            self.sample = self.sample.part(slice(-self.window, None))
            excess = max(0, len(self.seen) - 16 * self.window)
            self.seen = dict.fromkeys(itertools.islice(self.seen, excess, None))
        self.settled = len(self.sample.bins)

    def state_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("squares", "mass", "settled")}
        return plain | self.sample._asdict() | {"seen": np.fromiter(self.seen, np.uint64)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.squares, self.mass, self.settled = state["squares"], state["mass"], state["settled"]
        self.sample = HeldOutVotes(*(state[name] for name in HeldOutVotes._fields))
        self.seen = dict.fromkeys(state["seen"].tolist())
