"""The end of a run: the model and the summary."""

from typing import Any

from prefray.driver.context import LoopContext
from prefray.driver.exports import export_result
from prefray.driver.source import BatchSource
from prefray.driver.suspects import write_suspects
from prefray.errors import NeedsChange
from prefray.errors.redact import redact_tree
from prefray.report.card import model_card
from prefray.rollout.batch import COUNTS
from prefray.rundir.output import SUMMARY
from prefray.storage import Folder


def finish(context: LoopContext, source: BatchSource) -> dict[str, Any]:
    """summary.json comes last, and marks the run as finished."""
    spec, state = context.spec, context.state
    if not state.pairs:
        context.checkpoints.prune(keep=0)  # Resuming after the last batch could not help.
        refuse_untrained(source.summary())
    # One process can still be saved if the export fails, and only an open-ended run can go on.
    config = spec.config
    if config.checkpoint.every and (config.trainer.is_distributed or config.train.is_open_ended):
        context.checkpoints.save(state, context.actors.trainers)
    assert state.plan
    summary: dict[str, Any] = redact_tree(
        {
            "steps": state.step,
            "pairs": state.pairs,
            "stopped_early": state.stopped and state.step < spec.steps,
            "data": spec.report,
            "eval": state.evaluation or None,
            "noise": state.noise and state.noise.summary(),
            **source.summary(),
            "setup": context.actors.setup | state.plan._asdict(),
        }
    )
    export(context, "model", model_card(spec.config, spec.models.policy, summary))
    write_suspects(context)
    context.output.sync()
    context.output.write(SUMMARY, summary)
    return summary


def refuse_untrained(summary: dict[str, Any]) -> None:
    counts = ", ".join(f"{name}: {summary['online'][name]:,}" for name in COUNTS)
    raise NeedsChange(
        f"no batch gave a pair to learn from, so there is no trained model ({counts})."
        " Check that the judge tells replies apart, or raise online.samples or online.temperature"
    )


def export(context: LoopContext, name: str, card: str | None = None) -> Folder:
    tokenizer = context.spec.models.tokenizer
    return export_result(context.actors.trainers, tokenizer, context.output, name, card)
