"""Objectives: from the scores of a batch's examples to the loss of an update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefray.config import LossConfig
from prefray.data.groups import Batch, Scores
from prefray.errors import PrefrayError
from prefray.losses import LOSSES, Comparison, LossFunction

TOKEN_ERROR = 0.03
"""What is allowed for bf16's error in a token's log-probability."""


@dataclass(frozen=True)
class Doubt:
    """A label is right with the chance q, the sigmoid of `log_odds` plus `slope` times its margin.

    It is weighed by |2q - 1|, and reversed where q is under a half. With a slope it is only weighed
    by q, since a policy that reverses labels by its present margins learns its own mistakes.
    """

    log_odds: NDArray[np.float64]
    """Infinite for a label that is to count as it is."""
    slope: float
    mean_weight: float
    """Dividing by it keeps Adam's steps from shrinking."""

    def sets_aside(self, margins: NDArray[np.float32]) -> NDArray[np.bool_]:
        return self.log_odds + self.slope * margins < 0


@dataclass(frozen=True)
class Guidance:
    """What the driver tells the objective of one batch. All but `baseline` is about noise."""

    epsilon: float = 0.0
    offsets: NDArray[Any] | None = None
    """Added to each margin inside the loss."""
    doubt: Doubt | None = None
    baseline: float = 0.0
    """The log-ratio above which KTO counts a reply as a gain."""


UNGUIDED = Guidance()


@dataclass(frozen=True)
class Targets:
    """All that a loss needs besides the policy's scores. Tensors have a row for each example."""

    reference: Tensor
    lengths: Tensor
    """The scored tokens of each reply, and 0 where a ranking is padded."""
    labels: Tensor
    weights: Tensor
    baseline: float
    offsets: Tensor
    """This and the fields below come from the noise model, and only pairwise losses read them."""
    log_odds: Tensor
    epsilon: float
    doubt: Doubt | None

    @classmethod
    def of(cls, batch: Batch, reference: Scores, guidance: Guidance = UNGUIDED) -> Self:
        facts = (reference, batch.lengths, batch.labels, batch.weights)
        scores, lengths, labels, weights = (torch.tensor(x, dtype=torch.float32) for x in facts)
        doubt = guidance.doubt

        def column(values: NDArray[Any] | None) -> Tensor:
            return torch.zeros_like(labels) if values is None else torch.tensor(values).float()

        guided = column(guidance.offsets), column(doubt.log_odds if doubt else None)
        return cls(
            scores, lengths, labels, weights, guidance.baseline, *guided, guidance.epsilon, doubt
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
        tensors: Any = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **tensors)

    def take(self, members: list[int], device: torch.device) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        taken: Any = {k: v[members].to(device, non_blocking=True) for k, v in tensors.items()}
        return replace(self, **taken)


class Objective(ABC):
    """Turns scores into a loss. `scores` has a row for each example, with its replies' scores."""

    @abstractmethod
    def terms(self, scores: Tensor, targets: Targets) -> Tensor:
        """Each example's weighted loss, which must not depend on the other examples."""

    def total_weight(self, targets: Targets) -> Tensor:
        return targets.weights.double().sum()

    def reduce(self, terms: Tensor, targets: Targets) -> tuple[float, float]:
        """The loss of a whole update, and what the gradient of `terms.sum()` is divided by."""
        weight = self.total_weight(targets)
        return (terms.double().sum() / weight).item(), weight.item()

    def metrics(self, scores: Tensor, targets: Targets) -> dict[str, float | None]:
        """More for the update's line in metrics.jsonl."""
        return {}

    def results(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Each example's result and weight, whose weighted mean does not depend on the constants
        of the loss. So they show whether a model has learned, and which of two has learned more."""
        return self.terms(scores, targets) / targets.weights, targets.weights

    def is_below_rounding(self, scores: Tensor, targets: Targets) -> bool:
        """For scores in bf16: whether what is measured is under three times their likely error."""
        return False


class PairObjective(Objective):
    """A loss of losses.py, or the user's own, with soft labels, doubt and the SFT term."""

    def __init__(
        self, config: LossConfig, function: LossFunction | None = None, of_rewards: bool = False
    ) -> None:
        """`of_rewards` says that the scores are a reward head's, and not log-probabilities."""
        self.config, self.loss, self.of_rewards = config, LOSSES[config.type], of_rewards
        self.function, self.is_custom = function or self.loss.function, function is not None

    def compare(self, scores: Tensor, targets: Targets) -> Comparison:
        ratios = scores - targets.reference
        if self.config.length_average or (self.loss.reference_free and not self.of_rewards):
            ratios = ratios / targets.lengths
        chosen, rejected = ratios.unbind(1)
        chosen_length, rejected_length = targets.lengths.unbind(1)
        beta, epsilon, gamma = self.config.beta, targets.epsilon, self.config.gamma or 0.0
        return Comparison(chosen, rejected, chosen_length, rejected_length, beta, epsilon, gamma)

    def margins(self, batch: Batch, scores: Scores, reference: Scores) -> Scores:
        return self.compare(torch.tensor(scores), Targets.of(batch, reference)).margin.numpy()

    def terms(self, scores: Tensor, targets: Targets) -> Tensor:
        """Each pair's weighted loss. A soft label mixes the pair with its mirror image."""
        comparison = self.compare(scores, targets)
        shares = self.shares(comparison.margin.detach(), targets)
        shifted = comparison.chosen + targets.offsets / comparison.beta
        comparison = replace(comparison, chosen=shifted)
        counted = (targets.weights[:, None] * shares != 0).unbind(1)
        sides = list(map(self.apply_loss, (comparison, comparison.flipped()), counted))
        losses = torch.stack(sides, dim=1) - self.config.sft_weight * scores / targets.lengths
        return targets.weights * (shares * losses).sum(1)

    def apply_loss(self, comparison: Comparison, counted: Tensor) -> Tensor:
        """Each pair's loss. A user's loss gets only the pairs that are `counted`.

        It may be undefined for the others, and 0 times NaN is NaN. The named losses are finite
        everywhere, and picking pairs would make a GPU wait.
        """
        if not self.is_custom:
            return self.function(comparison)
        (places,), zeros = counted.nonzero(as_tuple=True), torch.zeros_like(comparison.chosen)
        if not len(places):
            return zeros
        picked: Any = {k: v[places] for k, v in vars(comparison).items() if isinstance(v, Tensor)}
        values = self.function(replace(comparison, **picked))
        if not isinstance(values, Tensor) or values.shape != places.shape:
            raise PrefrayError(
                "a loss must return a tensor with one value for each pair; leave out any mean or"
                " sum, which prefray takes itself"
            )
        return zeros.index_put((places,), values.to(zeros))

    def shares(self, margins: Tensor, targets: Targets) -> Tensor:
        """How much of each pair counts as it stands, and how much reversed."""
        shares = torch.stack([targets.labels, 1 - targets.labels], dim=1)
        if not (doubt := targets.doubt):
            return shares
        right = (targets.log_odds + doubt.slope * margins).sigmoid()[:, None]
        worth = (right if doubt.slope else 2 * right - 1) / doubt.mean_weight
        doubted = worth.abs() * torch.where(worth < 0, shares.flip(1), shares)
        return torch.where(targets.log_odds.isfinite()[:, None], doubted, shares)

    def reduce(self, terms: Tensor, targets: Targets) -> tuple[float, float]:
        if not self.loss.log_of_mean:
            return super().reduce(terms, targets)
        total = terms.double().sum()
        return -(-total / targets.weights.double().sum()).log().item(), -total.item()

    def metrics(self, scores: Tensor, targets: Targets) -> dict[str, float | None]:
        """TRL's measures, by its names. Ties have no winner, so accuracy leaves them out."""
        comparison = self.compare(scores, targets)
        leanings = (targets.labels - 0.5).sign()
        right = (comparison.margin * leanings > 0)[leanings != 0]
        logps = {
            "logps/chosen": scores[:, 0].mean().item(),
            "logps/rejected": scores[:, 1].mean().item(),
        }
        return {
            "rewards/chosen": (comparison.beta * comparison.chosen).mean().item(),
            "rewards/rejected": (comparison.beta * comparison.rejected).mean().item(),
            "rewards/margins": comparison.margin.mean().item(),
            "rewards/accuracies": right.double().mean().item() if len(right) else None,
        } | ({} if self.of_rewards else logps)

    def results(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """1 where the margin agrees with the label, and a half where it is 0. Ties do not count."""
        leanings = (targets.labels - 0.5).sign()
        return ((self.compare(scores, targets).margin * leanings).sign() + 1) / 2, leanings.abs()

    def is_below_rounding(self, scores: Tensor, targets: Targets) -> bool:
        errors = TOKEN_ERROR * targets.lengths.sqrt() * torch.tensor([1, -1])
        noise = self.compare(targets.reference + errors, targets).margin.norm()
        return not self.of_rewards and bool(self.compare(scores, targets).margin.norm() < 3 * noise)
