"""A whole run: prepare it, open its output, and train."""

import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from prefray.api.check import planned
from prefray.api.stages import refuse_arguments, train_stages
from prefray.cluster.connect import has_cluster
from prefray.cluster.nodes import this_machine
from prefray.cluster.place import place
from prefray.cluster.placement import training_needs
from prefray.config import Config, ConfigLike, load_config, with_own_loss
from prefray.console import say
from prefray.driver.context import Callback
from prefray.driver.exports import model_damage
from prefray.driver.finish import finish, refuse_untrained
from prefray.driver.supervise import Supervisor
from prefray.errors import DifferentRun, PrefrayError, needs_extra
from prefray.losses import LossFunction
from prefray.report.describe import result_lines, sample_lines
from prefray.report.page import write_report
from prefray.report.trackers import tracking
from prefray.rollout.judges.factory import is_opaque
from prefray.rollout.judges.function import JudgeFunction
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.identity import contents
from prefray.rundir.open_run import open_run
from prefray.rundir.output import SUMMARY, Output
from prefray.spec.run import RunSpec, prepare_run
from prefray.storage import Folder


class Result(NamedTuple):
    """What `train` returns."""

    summary: dict[str, Any]
    """What summary.json holds."""
    model_path: Folder


def train(
    config: ConfigLike,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    loss: LossFunction | None = None,
    judge: JudgeFunction | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train a model on preferences. If the output holds this same run, go on with it.

    With `stages`, the summary has each one's under `stages`, and the model is the last policy.

    Args:
        config: The path of a YAML file, a dict of the same shape, or a `Config`.
        train_data: A list of rows, a Dataset or a DataFrame, in place of `data.train`.
        eval_data: Likewise, in place of `data.eval`.
        loss: Takes a `Comparison` and returns each pair's loss, in place of `loss.type`'s formula.
        judge: A function or a class that scores or compares replies, in place of `judge.path`.
        callbacks: Each gets every update's metrics, and may return True to end the run.

    Raises:
        PrefrayError: For bad input, with a message that names the cause.
    """
    started = time.monotonic()
    settings = with_own_loss(load_config(config), loss)
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise PrefrayError("callbacks should be a list of functions")
    if settings.stages:
        refuse_arguments(train_data=train_data, eval_data=eval_data, loss=loss, judge=judge)
        return Result(*train_stages(settings, partial(train, callbacks=callbacks), refuse_unfit))
    refuse_missing_backend(settings)
    prepare = partial(prepare_run, train_data=train_data, eval_data=eval_data, judge=judge)
    with open_run(settings, prepare, partial(contents, loss=loss)) as run:
        spec, output = run.spec, run.output
        online = spec.config.online
        opaque = loss is not None or bool(online and is_opaque(online.judge, judge))
        if summary := finished(output, spec, opaque):
            say(f"The run in {output.name} is already finished")
        else:
            supervisor = Supervisor(spec, output, loss, callbacks, started)
            identity = run.record()
            say("Starting Ray and loading the models")
            where = (identity, output.folder, output.local, supervisor.state.step)
            with tracking(spec.config, *where) as trackers:
                supervisor.callbacks = [reopening(output), *trackers, *callbacks]
                summary = supervisor.run(finish)
    say(*result_lines(summary), *sample_lines(summary.get("samples", [])))
    say(f"The model is in {output.name.rstrip('/')}/model")
    say(f"The report is {write_report(output.name)}")
    return Result(summary, output.model)


def refuse_missing_backend(config: Config) -> None:
    """On a cluster it is the nodes that need it, and they say so themselves."""
    if config.trainer.backend == "deepspeed" and not (has_cluster() or find_spec("deepspeed")):
        raise needs_extra("deepspeed", "trainer.backend: deepspeed")


def refuse_unfit(spec: RunSpec) -> None:
    """What a run would otherwise find only as it starts its actors."""
    refuse_missing_backend(spec.config)
    if not has_cluster() and (shortfall := place(training_needs(spec.config), this_machine())[1]):
        raise PrefrayError(shortfall)
    planned(spec)


def finished(output: Output, spec: RunSpec, opaque: bool) -> dict[str, Any] | None:
    """The summary, if no work is left. An `opaque` loss or judge cannot be seen to be the same."""
    summary, run = output.summary(), f"the run in {output.name}"
    checkpoints = Checkpoints(output, spec.config.checkpoint.keep).steps()
    if max([summary.get("steps", 0), *checkpoints]) > spec.steps:
        raise DifferentRun(
            f"{run} is already past update {spec.steps}, where this config ends; raise"
            " train.epochs or train.max_steps, or choose another output"
        )
    if not summary:
        return None
    if not (summary["stopped_early"] or summary["steps"] == spec.steps):
        if checkpoints:
            return None
        raise DifferentRun(
            f"{run} ended at update {summary['steps']} with no checkpoint, so it cannot be made"
            f" longer; to train its model further, set model.name={output.model} and another output"
        )
    if not summary["pairs"]:
        refuse_untrained(summary)
    if opaque:
        raise PrefrayError(
            f"{run} is finished, and prefray cannot tell whether its loss or judge, which is Python"
            f" code, has changed since; use its model in {output.model}, or choose another output"
        )
    if not (damage := model_damage(output)):
        return summary
    if summary["steps"] not in checkpoints:
        raise PrefrayError(
            f"{run} is finished, but {damage}, and no checkpoint has its last weights;"
            " put the model back, or train again in another output"
        )
    say(f"The run is finished, but {damage}, so the model is exported again")
    return None


def reopening(output: Output) -> Callback:
    """A run that is made longer counts as finished until it has made another update."""

    def remove_summary(_: dict[str, Any]) -> None:
        if stale:
            with output.writing():
                output.written.remove(stale.pop())

    stale = [SUMMARY] if output.summary() else []
    return remove_summary
