"""Measure the policy on a set of pairs."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefray.data.groups import Scores
from prefray.driver.context import LoopContext
from prefray.driver.reference_scores import ReferenceScores
from prefray.model.objective import UNGUIDED, Guidance, Objective, Targets
from prefray.model.source import ModelSource
from prefray.workers import exact

FP32_COST = 20
"""About how many pairs a GPU trains on in the time that it takes to evaluate one in fp32."""


def policy_scores(
    context: LoopContext, reference: ReferenceScores, title: str, guidance: Guidance = UNGUIDED
) -> tuple[Tensor, Targets]:
    """The policy's scores of a whole set. This also completes its reference scores."""
    actors, scores, targets = context.actors, [], []
    order = reference.order
    for ready in context.progress.track(
        title, actors.prefetcher.batches(reference, order), len(order)
    ):
        context.signals.check()
        scores.append(actors.trainers.score(ready.batch.groups)[ready.batch.reply_numbers])
        targets.append(Targets.of(ready.batch, ready.reference, guidance))
    return torch.from_numpy(np.concatenate(scores)), Targets.joined(targets)


def evaluate_pairs(
    context: LoopContext, held_out: ReferenceScores, final: bool = False
) -> dict[str, Any]:
    """The `final` evaluation is of the export, which is in fp32, wherever the cost allows."""
    state, objective = context.state, context.objective
    guidance = state.noise.for_evaluation() if state.noise else UNGUIDED
    logps, targets = policy_scores(context, held_out, "Evaluating", guidance)
    caveat = rounding_caveat(objective, logps, targets) if state.precision == "bf16" else {}
    is_cheap = context.actors.setup["device"] == "cpu" or FP32_COST * len(logps) <= state.pairs
    repeats = final and caveat and (is_cheap or caveat["below_rounding"])
    if repeats and (found := exact_scores(context, held_out)):
        logps, reference = map(torch.from_numpy, found)
        targets, caveat = replace(targets, reference=reference), {}
    results, weights = objective.results(logps, targets)
    state.held_out = {"results": results.numpy(), "weights": weights.numpy()}
    return pair_metrics(objective, logps, targets) | caveat


def exact_scores(context: LoopContext, held_out: ReferenceScores) -> tuple[Scores, Scores] | None:
    """The policy's and the reference's, in fp32. None if the trainer's ranks cannot give them."""
    models, trainers = context.spec.models, context.actors.trainers
    pairs, order = held_out.pairs, held_out.order

    def scores(model: ModelSource, trained: bool) -> Scores | None:
        if not trainers.call(exact.hold, model, trained):
            return None
        parts = []
        for batch in context.progress.track(
            "Evaluating in fp32", map(pairs.batch, order), len(order)
        ):
            context.signals.check()
            parts.append(trainers.call(exact.score, batch.groups)[batch.reply_numbers])
        return None if np.isnan(logps := np.concatenate(parts)).any() else logps

    reference = policy = scores(models.policy, trained=True)
    if policy is not None:
        reference = scores(models.reference, False) if models.reference else np.zeros_like(policy)
    trainers.call(exact.release)
    return None if policy is None or reference is None else (policy, reference)


def rounding_caveat(objective: Objective, logps: Tensor, targets: Targets) -> dict[str, bool]:
    return {"below_rounding": objective.is_below_rounding(logps, targets)}


def pair_metrics(objective: Objective, logps: Tensor, targets: Targets) -> dict[str, float | None]:
    loss, _ = objective.reduce(objective.terms(logps, targets), targets)
    metrics = objective.metrics(logps, targets)
    accuracy = (
        {"accuracy": metrics.pop("rewards/accuracies")} if "rewards/accuracies" in metrics else {}
    )
    return {**accuracy, "loss": loss, "pairs": len(logps), **metrics}


def merit(evaluation: dict[str, Any]) -> list[float]:
    """Orders evaluations: by the win rate, then accuracy, then the loss. Empty if one is NaN."""
    signs = {"win_rate": 1, "accuracy": 1, "loss": -1}
    values = [sign * evaluation[k] for k, sign in signs.items() if evaluation.get(k) is not None]
    return values if all(map(math.isfinite, values)) else []
