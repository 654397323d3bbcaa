"""Apply a loss to scored pairs: labels, weights, the SFT term, and the reduction over an update."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prefray.config import LossConfig
from prefray.data.pairs import Logps, Pair
from prefray.errors import PrefrayError
from prefray.losses import LOSSES, Comparison, LossFunction


@dataclass(frozen=True)
class Guidance:
    """What the driver knows of the labels' noise, for one batch."""

    epsilon: float = 0.0


UNGUIDED = Guidance()


@dataclass(frozen=True)
class Targets:
    """All that the loss needs besides the policy's scores. Tensors have a row for each pair."""

    reference: Tensor
    lengths: Tensor
    labels: Tensor
    weights: Tensor
    epsilon: float

    @classmethod
    def of(cls, pairs: Iterable[Pair], reference: Logps, guidance: Guidance = UNGUIDED) -> Self:
        facts = [(*pair.lengths, pair.label, pair.weight) for pair in pairs]
        table = torch.from_numpy(np.hstack([reference, facts], dtype=np.float32))
        return cls(table[:, :2], table[:, 2:4], table[:, 4], table[:, 5], guidance.epsilon)

    def take(self, members: list[int], device: torch.device) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        taken: Any = {k: v[members].to(device, non_blocking=True) for k, v in tensors.items()}
        return replace(self, **taken)


class Objective:
    def __init__(self, config: LossConfig, function: LossFunction | None = None) -> None:
        self.config, self.loss = config, LOSSES[config.type]
        self.function = function or self.loss.function

    def compare(self, logps: Tensor, targets: Targets) -> Comparison:
        ratios = logps - targets.reference
        if self.config.length_average or self.loss.reference_free:
            ratios = ratios / targets.lengths
        chosen, rejected = ratios.unbind(1)
        chosen_length, rejected_length = targets.lengths.unbind(1)
        beta, epsilon, gamma = self.config.beta, targets.epsilon, self.config.gamma or 0.0
        return Comparison(chosen, rejected, chosen_length, rejected_length, beta, epsilon, gamma)

    def terms(self, logps: Tensor, targets: Targets) -> Tensor:
        """Each pair's weighted loss. A soft label mixes the pair with its mirror image."""
        comparison = self.compare(logps, targets)
        sides = [self.function(comparison), self.function(comparison.flipped())]
        if getattr(sides[0], "shape", None) != targets.labels.shape:
            raise PrefrayError("a loss must return a tensor with one value for each pair")
        losses = torch.stack(sides, dim=1) - self.config.sft_weight * logps / targets.lengths
        shares = torch.stack([targets.labels, 1 - targets.labels], dim=1)
        return targets.weights * (shares * losses).sum(1)

    def reduce(self, terms: Tensor, targets: Targets) -> tuple[float, float]:
        """The loss of a whole update, and what the gradient of `terms.sum()` is divided by."""
        total, weight = terms.double().sum(), targets.weights.double().sum()
        if self.loss.log_of_mean:
            return -(-total / weight).log().item(), -total.item()
        return (total / weight).item(), weight.item()

    def metrics(self, logps: Tensor, targets: Targets) -> dict[str, float | None]:
        """TRL's measures, by its names. Ties have no winner, so accuracy leaves them out."""
        comparison = self.compare(logps, targets)
        leanings = (targets.labels - 0.5).sign()
        right = (comparison.margin * leanings > 0)[leanings != 0]
        return {
            "rewards/chosen": (comparison.beta * comparison.chosen).mean().item(),
            "rewards/rejected": (comparison.beta * comparison.rejected).mean().item(),
            "rewards/margins": comparison.margin.mean().item(),
            "rewards/accuracies": right.double().mean().item() if len(right) else None,
            "logps/chosen": logps[:, 0].mean().item(),
            "logps/rejected": logps[:, 1].mean().item(),
        }
