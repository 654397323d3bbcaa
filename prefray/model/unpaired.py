"""The objectives of single replies: supervised fine-tuning, and KTO."""

import torch
from torch import Tensor

from prefray.config import LossConfig
from prefray.model.objective import TOKEN_ERROR, Objective, Targets


class SftObjective(Objective):
    """The negative log-probability of a scored token, as a mean over the whole batch."""

    def terms(self, scores: Tensor, targets: Targets) -> Tensor:
        return -targets.weights * scores[:, 0]

    def total_weight(self, targets: Targets) -> Tensor:
        return targets.weights.double() @ targets.lengths[:, 0].double()

    def metrics(self, scores: Tensor, targets: Targets) -> dict[str, float | None]:
        return {"tokens": int(targets.lengths.sum())}

    def results(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        return -scores[:, 0] / targets.lengths[:, 0], targets.weights * targets.lengths[:, 0]


class KtoObjective(Objective):
    """Raises good replies above a baseline, the policy's KL, and lowers bad ones below it."""

    def __init__(self, config: LossConfig, thumbs_up: float) -> None:
        self.beta = config.beta
        self.up, self.down = config.desirable_weight or 1.0, config.undesirable_weight or 1.0
        if not (config.desirable_weight or config.undesirable_weight) and 0 < thumbs_up < 1:
            odds = thumbs_up / (1 - thumbs_up)
            self.up, self.down = max(1.0, 1 / odds), max(1.0, odds)

    def terms(self, scores: Tensor, targets: Targets) -> Tensor:
        gains = self.beta * ((scores - targets.reference)[:, 0] - targets.baseline)
        up, down = self.up * (-gains).sigmoid(), self.down * gains.sigmoid()
        return targets.weights * torch.where(targets.labels > 0.5, up, down)

    def metrics(self, scores: Tensor, targets: Targets) -> dict[str, float | None]:
        """Accuracy is how often a thumbs-up has a higher reward than a thumbs-down."""
        rewards, is_up = self.beta * (scores - targets.reference)[:, 0], targets.labels > 0.5
        up, down = rewards[is_up], rewards[~is_up].sort().values
        has_both = bool(len(up) and len(down))
        below, upto = (torch.searchsorted(down, up, right=right) for right in (False, True))
        return {
            "rewards/chosen": mean(up),
            "rewards/rejected": mean(down),
            "rewards/margins": (up.mean() - down.mean()).item() if has_both else None,
            "rewards/accuracies": mean((below + upto) / 2 / len(down)) if has_both else None,
            "logps/chosen": mean(scores[is_up]),
            "logps/rejected": mean(scores[~is_up]),
        }

    def results(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """The share of the opposite thumbs against which each is on the right side."""
        rewards, is_up = (scores - targets.reference)[:, 0], targets.labels > 0.5
        results, weights = torch.zeros_like(rewards), torch.zeros_like(rewards)
        for own, sign in [(is_up, 1), (~is_up, -1)] if 0 < is_up.sum() < len(is_up) else []:
            others = (sign * rewards[~own]).sort().values
            ranks = (
                torch.searchsorted(others, sign * rewards[own], right=r) for r in (False, True)
            )
            results[own], weights[own] = sum(ranks) / 2 / len(others), 1 / own.sum()
        return results, weights

    def is_below_rounding(self, scores: Tensor, targets: Targets) -> bool:
        errors = TOKEN_ERROR * targets.lengths.sqrt()
        return bool((scores - targets.reference).norm() < 3 * errors.norm())


def mean(values: Tensor) -> float | None:
    return values.mean().item() if len(values) else None
