"""The losses. To add one, write its function and list it in `LOSSES`.

Only tensor methods are used here, so that the config can read this file without importing torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Comparison:
    """What a loss sees. Each tensor has one value a pair."""

    chosen: Tensor
    """The chosen reply's log-ratio, policy over reference; a token's mean if lengths average."""
    rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor
    beta: float
    epsilon: float
    gamma: float

    @property
    def h(self) -> Tensor:
        return self.chosen - self.rejected

    @property
    def margin(self) -> Tensor:
        return self.beta * self.h

    def flipped(self) -> Comparison:
        return replace(
            self,
            chosen=self.rejected,
            rejected=self.chosen,
            chosen_length=self.rejected_length,
            rejected_length=self.chosen_length,
        )


type LossFunction = Callable[[Comparison], Tensor]


def softplus(x: Tensor) -> Tensor:
    return x.logaddexp(x.new_zeros(()))


def dpo(c: Comparison) -> Tensor:
    return softplus(-c.margin)


def cdpo(c: Comparison) -> Tensor:
    return (1 - c.epsilon) * dpo(c) + c.epsilon * dpo(c.flipped())


def ipo(c: Comparison) -> Tensor:
    target = 1 / (2 * c.beta)
    return (1 - c.epsilon) * (c.h - target) ** 2 + c.epsilon * (c.h + target) ** 2


def rdpo(c: Comparison) -> Tensor:
    return ((1 - c.epsilon) * dpo(c) - c.epsilon * dpo(c.flipped())) / (1 - 2 * c.epsilon)


def drdpo(c: Comparison) -> Tensor:
    """-p, which `log_of_mean` turns into -log mean(p) for the whole update."""
    return -c.margin.sigmoid()


def hinge(c: Comparison) -> Tensor:
    return (1 - c.margin).relu()


def simpo(c: Comparison) -> Tensor:
    return softplus(c.gamma - c.margin)


def orpo(c: Comparison) -> Tensor:
    return c.beta * softplus(log_odds(c.rejected) - log_odds(c.chosen)) - c.chosen


def log_odds(logp: Tensor) -> Tensor:
    logp = logp.clamp(max=-1e-7)  # A reply that is certain has no finite odds.
    return logp - (-logp.expm1()).log()


@dataclass(frozen=True)
class Loss:
    """A loss function, and which settings and hooks apply to it."""

    function: LossFunction
    epsilon: float | Literal["auto"] | None = None
    """The default, or None if the loss has no use for it. Likewise `gamma`."""
    gamma: float | None = None
    reference_free: bool = False
    """The loss compares the policy's mean log-probabilities a token, with no reference."""
    needs_probabilities: bool = False
    """It reads `chosen` as a log-probability, so that may be neither a reward nor shifted."""
    log_of_mean: bool = False
    """An update's loss is -log(-mean) of the pairs' values, where others take the mean."""
    adaptive: bool = False
    """The noise model weighs and reverses labels; see noise/model.py."""
    log_odds: float = 1.0
    """Turns a margin into log-odds, for the length correction. IPO's margin settles at p - 1/2,
    which is about a quarter of the log-odds."""


LOSSES = {
    "auto": Loss(dpo, adaptive=True),
    "dpo": Loss(dpo),
    "cdpo": Loss(cdpo, epsilon="auto"),
    "ipo": Loss(ipo, epsilon=0.0, log_odds=4.0),
    "rdpo": Loss(rdpo, epsilon="auto"),
    "drdpo": Loss(drdpo, log_of_mean=True),
    "hinge": Loss(hinge),
    "simpo": Loss(simpo, gamma=0.5, reference_free=True),
    "orpo": Loss(orpo, reference_free=True, needs_probabilities=True),
}

type Unit = Literal["pairs", "demonstrations", "thumbs"]
"""What a loss's examples are."""
UNPAIRED: dict[str, Unit] = {"sft": "demonstrations", "kto": "thumbs"}
"""The losses of single replies, whose formulas are in model/unpaired.py."""
