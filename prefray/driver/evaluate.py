"""Measure the policy on a set of pairs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefray.data.order import in_order
from prefray.data.pairs import Logps
from prefray.data.pairset import PairSet
from prefray.driver.context import LoopContext
from prefray.driver.reference_group import ReferenceScores
from prefray.model.objective import Objective, Targets
from prefray.model.source import ModelSource
from prefray.workers import exact

BATCH_PAIRS = 64
"""For each rank."""
TOKEN_ERROR = 0.03
"""What is allowed for bf16's error in a token's log-probability."""
FP32_COST = 20
"""About how many pairs a GPU trains on in the time that it takes to evaluate one in fp32."""


def policy_scores(context: LoopContext, scored: ReferenceScores, title: str) -> Tensor:
    """The policy's scores of a whole set. This also completes its reference scores."""
    actors, scores = context.actors, []
    indices = in_order(scored.pairs, BATCH_PAIRS * context.spec.config.trainer.workers)
    for batch in context.progress.track(
        title, actors.references.ahead(scored, indices), len(indices)
    ):
        context.signals.check()
        scores.append(actors.trainers.score(batch.pairs))
    return torch.from_numpy(np.concatenate(scores))


def margins(context: LoopContext, scored: ReferenceScores, title: str) -> np.ndarray:
    logps = policy_scores(context, scored, title)
    return context.objective.compare(logps, Targets.of(scored.pairs, scored.logps)).margin.numpy()


def evaluate_pairs(
    context: LoopContext, held_out: ReferenceScores, final: bool = False
) -> dict[str, Any]:
    """The `final` evaluation is of the export, which is in fp32, wherever the cost allows."""
    state, objective = context.state, context.objective
    logps = policy_scores(context, held_out, "Evaluating")
    targets = Targets.of(held_out.pairs, held_out.logps, state.noise.for_evaluation())
    caveat = rounding_caveat(objective, logps, targets) if state.precision == "bf16" else {}
    is_cheap = context.actors.setup["device"] == "cpu" or FP32_COST * len(logps) <= state.pairs
    repeats = final and caveat and (is_cheap or caveat["below_rounding"])
    if repeats and (found := exact_scores(context, held_out.pairs)):
        logps, caveat = torch.from_numpy(found[0]), {}
        targets = Targets.of(held_out.pairs, found[1], state.noise.for_evaluation())
    state.margins = objective.compare(logps, targets).margin.numpy()
    return pair_metrics(objective, logps, targets) | caveat


def exact_scores(context: LoopContext, pairs: PairSet) -> tuple[Logps, Logps] | None:
    """The policy's and the reference's, in fp32. None if the trainer's ranks cannot give them."""
    spec, trainers = context.spec, context.actors.trainers
    batches = in_order(pairs, BATCH_PAIRS * spec.config.trainer.workers)

    def scores(model: ModelSource, trained: bool) -> Logps | None:
        if not trainers.call(exact.hold, model, trained):
            return None
        parts = []
        for batch in context.progress.track("Evaluating in fp32", batches, len(batches)):
            context.signals.check()
            parts.append(trainers.call(exact.score, pairs.take(batch)))
        return None if np.isnan(logps := np.concatenate(parts)).any() else logps

    reference = policy = scores(spec.policy, trained=True)
    if policy is not None:
        reference = (
            scores(spec.reference, trained=False) if spec.reference else np.zeros_like(policy)
        )
    trainers.call(exact.release)
    return None if policy is None or reference is None else (policy, reference)


def rounding_caveat(objective: Objective, logps: Tensor, targets: Targets) -> dict[str, bool]:
    """For scores in bf16: whether the margins are under three times the error allowed for."""
    errors = TOKEN_ERROR * targets.lengths.sqrt() * torch.tensor([1, -1])
    noise = objective.compare(targets.reference + errors, targets).margin
    return {
        "below_rounding": bool(objective.compare(logps, targets).margin.norm() < 3 * noise.norm())
    }


def pair_metrics(objective: Objective, logps: Tensor, targets: Targets) -> dict[str, float | None]:
    loss, _ = objective.reduce(objective.terms(logps, targets), targets)
    metrics = objective.metrics(logps, targets)
    accuracy = metrics.pop("rewards/accuracies")
    return {"accuracy": accuracy, "loss": loss, "pairs": len(logps), **metrics}
