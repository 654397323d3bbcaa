"""Measure the policy on a set of pairs."""

import numpy as np
import torch
from torch import Tensor

from prefray.data.order import in_order
from prefray.driver.references import Scored
from prefray.driver.session import Session
from prefray.model.objective import Objective, Targets

BATCH_PAIRS = 64
"""For each rank."""


def policy_scores(session: Session, scored: Scored, title: str) -> Tensor:
    """The policy's scores of a whole set. This also completes its reference scores."""
    crew, scores = session.crew, []
    indices = in_order(scored.pairs, BATCH_PAIRS * session.job.config.trainer.workers)
    for batch in session.progress.track(
        title, crew.references.ahead(scored, indices), len(indices)
    ):
        session.signals.check()
        scores.append(crew.trainers.score(batch.pairs))
    return torch.from_numpy(np.concatenate(scores))


def margins(session: Session, scored: Scored, title: str) -> np.ndarray:
    logps = policy_scores(session, scored, title)
    return session.objective.compare(logps, Targets.of(scored.pairs, scored.logps)).margin.numpy()


def evaluate_pairs(session: Session, held_out: Scored) -> dict[str, float | None]:
    logps = policy_scores(session, held_out, "Evaluating")
    targets = Targets.of(held_out.pairs, held_out.logps, session.state.noise.for_evaluation())
    session.state.margins = session.objective.compare(logps, targets).margin.numpy()
    return pair_metrics(session.objective, logps, targets)


def pair_metrics(objective: Objective, logps: Tensor, targets: Targets) -> dict[str, float | None]:
    loss, _ = objective.reduce(objective.terms(logps, targets), targets)
    metrics = objective.metrics(logps, targets)
    accuracy = metrics.pop("rewards/accuracies")
    return {"accuracy": accuracy, "loss": loss, "pairs": len(logps), **metrics}
