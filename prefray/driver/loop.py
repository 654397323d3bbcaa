"""The training loop, for offline and online runs alike."""

from typing import Any

import numpy as np

from prefray.driver.context import LoopContext
from prefray.driver.evaluate import evaluate_pairs, merit
from prefray.driver.reference_scores import ScoredBatch
from prefray.driver.schedule import learning_rate
from prefray.driver.source import BatchSource
from prefray.driver.start import note_start
from prefray.model.objective import PairObjective


def run_loop(context: LoopContext, source: BatchSource) -> None:
    state, batches = context.state, source.batches()
    if not state.step:
        note_start(context)
    if state.line:  # An actor was lost between an update and its conclusion.
        conclude(context, source, state.line)
    while state.step < context.spec.steps and not state.stopped:
        context.signals.check()
        context.checkpoints.finish(wait=False)
        line = update(context, source, next(batches))
        if line["pairs"]:
            context.actors.note_kernels()
        conclude(context, source, line)
    context.checkpoints.finish()
    context.signals.check()
    if state.evaluation is None:
        state.evaluation = evaluate(context, source)
    elif (
        state.step < context.spec.steps
        and state.eval_reference
        and "below_rounding" in state.evaluation
    ):
        # A callback ended the run, so its last evaluation was not known to be the final one.
        others = {k: v for k, v in state.evaluation.items() if k != "below_rounding"}
        state.evaluation = others | evaluate_pairs(context, state.eval_reference, final=True)


def update(context: LoopContext, source: BatchSource, ready: ScoredBatch) -> dict[str, Any]:
    """Train on a batch, and return its metrics. The state changes only once that has worked."""
    spec, state, batch, done = context.spec, context.state, ready.batch, None
    measures: dict[str, Any] = {"loss": None}
    if batch:  # An online batch may have no pair.
        rate, guidance = learning_rate(spec.config.train, state.step, spec.steps), ready.guidance
        if state.noise:
            guidance = state.noise.guide(ready.indices, batch, ready.features)
        done = context.actors.trainers.step(batch, ready.reference, rate, guidance)
        measures, state.plan = done.metrics, done.plan
        if state.noise and isinstance(context.objective, PairObjective):
            margins = context.objective.margins(batch, done.scores, ready.reference)
            measures |= state.noise.observe(ready.indices, batch, margins, ready.features)
    measures |= source.trained(done)
    state.step, state.updates = state.step + 1, state.updates + bool(done)
    state.pairs, state.seconds = state.pairs + len(batch), context.clock()
    state.line = {"step": state.step, "time": state.seconds, "pairs": len(batch), **measures}
    state.evaluation = None
    return state.line


def conclude(context: LoopContext, source: BatchSource, line: dict[str, Any]) -> None:
    """Evaluate, log and save."""
    spec, state = context.spec, context.state
    if state.step % spec.eval_interval == 0 or state.step == spec.steps:
        state.evaluation = evaluate(context, source)
        line |= {f"eval/{name}": value for name, value in state.evaluation.items()}
    context.output.append("metrics.jsonl", [line])
    state.line = None
    context.progress.update(line, state.plan)
    answers = [callback(line) for callback in context.callbacks]
    state.stopped = any(answer is True or answer is np.True_ for answer in answers)
    is_best = state.best_step == state.step < spec.steps  # The last weights are exported anyway.
    if (every := spec.config.checkpoint.every) and (state.step % every == 0 or is_best):
        context.checkpoints.begin(state, context.actors.trainers)


def evaluate(context: LoopContext, source: BatchSource) -> dict[str, Any]:
    state = context.state
    final = state.stopped or state.step == context.spec.steps
    found = evaluate_pairs(context, state.eval_reference, final) if state.eval_reference else {}
    found |= source.evaluate()
    if (own := merit(found)) and own >= state.best.get("merit", own):
        state.best = {"step": state.step, "merit": own}
    return found
