"""The end of a run: the model and the summary."""

from operator import attrgetter
from typing import Any

import numpy as np

from prefray.data.digest import text_digest
from prefray.data.table import SIDES
from prefray.driver.context import LoopContext
from prefray.driver.exports import export_result
from prefray.driver.reference_pass import form_opinion
from prefray.driver.source import BatchSource
from prefray.driver.start import before_and_after
from prefray.driver.state import State
from prefray.driver.suspects import write_suspects
from prefray.errors import NeedsChange
from prefray.errors.redact import redact_tree
from prefray.noise.labels import Labels
from prefray.report.card import model_card
from prefray.report.learned import verdict
from prefray.report.page.read import lines, sampled
from prefray.rollout.batch import COUNTS
from prefray.rundir.output import METRICS, SUMMARY
from prefray.rundir.record import HELD_OUT
from prefray.spec.run import RunSpec
from prefray.storage import Folder
from prefray.workers.trainer import TrainerWorker


def finish(context: LoopContext, source: BatchSource) -> dict[str, Any]:
    """summary.json comes last, and marks the run as finished."""
    spec, state = context.spec, context.state
    if not state.pairs:
        context.checkpoints.prune(keep=0)  # Resuming after the last batch could not help.
        refuse_untrained(source.summary())
    # One process can still be saved if the export fails, and only an open-ended run can go on.
    config, trainers = spec.config, context.actors.trainers
    if config.checkpoint.every and (config.trainer.is_distributed or config.train.is_open_ended):
        context.checkpoints.save(state, trainers)
    assert state.plan
    if state.opinion:  # A reference that ran beside training has only now read all that it will.
        form_opinion(state.opinion, state.train_reference)
    if state.noise:
        state.noise.settle()
    held_out = held_out_results(spec, state)
    updates = sampled(lines(context.output.local / METRICS)).rows
    kept = [*context.checkpoints.steps(), state.step]
    summary: dict[str, Any] = redact_tree(
        {
            "steps": state.step,
            "pairs": state.pairs,
            "stopped_early": state.stopped and state.step < spec.steps,
            "data": spec.report,
            "eval": state.evaluation or None,
            "best_step": state.best_step if state.best_step in kept else None,
            "learned": verdict(
                config, held_out, state.evaluation or {}, updates, spec.order.steps_per_epoch
            ),
            "samples": before_and_after(context),
            "noise": state.noise and state.noise.summary(),
            **source.summary(),
            "setup": context.actors.setup
            | state.plan._asdict()
            | {
                "lora": trainers.call(TrainerWorker.lora_settings),
                "learning_rate": config.train.learning_rate,
            },
        }
    )
    export(
        context,
        "model",
        model_card(
            config, spec.models.policy, summary, trainers.call(attrgetter("as_adapter")), state.step
        ),
    )
    write_suspects(context)
    if held_out:
        context.output.write(HELD_OUT, held_out)
    context.checkpoints.prune(config.checkpoint.keep, trainers.digest_files, state.best_step)
    context.output.sync()
    context.output.write(SUMMARY, summary)
    return summary


def held_out_results(spec: RunSpec, state: State) -> dict[str, Any]:
    """What held_out.json holds: lists with a value for each example, which has no text there."""
    if not (spec.eval and state.held_out):
        return {}
    prompts, *replies = (spec.eval.column(f"{side}_key").tolist() for side in SIDES)
    start = state.start.get("results")
    return {
        "measure": "loss" if spec.config.loss.type == "sft" else "accuracy",
        "unit": spec.config.loss.unit,
        "examples": [text_digest(*keys)[:16] for keys in zip(prompts, *replies, strict=True)],
        "units": np.unique(Labels.of(spec.eval).units, return_inverse=True)[1].tolist(),
        **{name: values.tolist() for name, values in state.held_out.items()},
        "start": None if start is None else start.tolist(),
    }


def refuse_untrained(summary: dict[str, Any]) -> None:
    counts = ", ".join(f"{name}: {summary['online'][name]:,}" for name in COUNTS)
    raise NeedsChange(
        f"no batch gave a pair to learn from, so there is no trained model ({counts})."
        " Check that the judge tells replies apart, or raise online.samples or online.temperature"
    )


def export(context: LoopContext, name: str, card: str | None = None) -> Folder:
    tokenizer = context.spec.models.tokenizer
    return export_result(context.actors.trainers, tokenizer, context.output, name, card)
