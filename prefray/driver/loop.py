"""The training loop, for offline and online runs alike."""

from typing import Any

import numpy as np

from prefray.driver.evaluate import evaluate_pairs
from prefray.driver.references import Batch
from prefray.driver.schedule import learning_rate
from prefray.driver.session import Session
from prefray.driver.source import Source


def run_loop(session: Session, source: Source) -> None:
    state, batches = session.state, source.batches()
    if state.line:  # An actor was lost between an update and its conclusion.
        conclude(session, source, state.line)
    while state.step < session.job.steps and not state.stopped:
        session.signals.check()
        line = update(session, source, next(batches))
        conclude(session, source, line)
    session.signals.check()
    if state.evaluation is None:
        state.evaluation = evaluate(session, source)
    elif state.step < session.job.steps and state.eval and "below_rounding" in state.evaluation:
        # A callback ended the run, so its last evaluation was not known to be the final one.
        others = {k: v for k, v in state.evaluation.items() if k != "below_rounding"}
        state.evaluation = others | evaluate_pairs(session, state.eval, final=True)


def update(session: Session, source: Source, batch: Batch) -> dict[str, Any]:
    """The state changes only once the trainer has answered, and then all at once."""
    job, state, done = session.job, session.state, None
    measures: dict[str, Any] = {"loss": None}
    if batch.pairs:
        rate = learning_rate(job.config.train, state.step, job.steps)
        guidance = state.noise.guide(batch.indices, batch.pairs)
        done = session.crew.trainers.step(batch.pairs, batch.reference, rate, guidance)
        measures = done.metrics | state.noise.observe(batch.indices, batch.pairs, done.margins)
        state.plan = done.plan
    measures |= source.trained(batch, done)
    state.step, state.updates = state.step + 1, state.updates + bool(done)
    state.pairs, state.seconds = state.pairs + len(batch.pairs), session.clock()
    state.line = {"step": state.step, "time": state.seconds, "pairs": len(batch.pairs), **measures}
    state.evaluation = None
    return state.line


def conclude(session: Session, source: Source, line: dict[str, Any]) -> None:
    """Evaluate, log and save."""
    job, state = session.job, session.state
    if state.step % (job.config.eval.every or job.steps_per_epoch) == 0 or state.step == job.steps:
        state.evaluation = evaluate(session, source)
        line |= {f"eval/{name}": value for name, value in state.evaluation.items()}
    session.output.append("metrics.jsonl", [line])
    state.line = None
    session.progress.update(line, state.plan)
    answers = [callback(line) for callback in session.callbacks]
    state.stopped = any(answer is True or answer is np.True_ for answer in answers)
    if (every := job.config.checkpoint.every) and state.step % every == 0:
        session.checkpoints.save(state, session.crew.trainers)


def evaluate(session: Session, source: Source) -> dict[str, Any]:
    state = session.state
    final = state.stopped or state.step == session.job.steps
    return (evaluate_pairs(session, state.eval, final) if state.eval else {}) | source.evaluate()
