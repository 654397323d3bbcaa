"""A whole run: prepare the job, claim the output, train."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from prefray.cluster.connect import has_cluster
from prefray.config import ConfigLike, load_config
from prefray.driver.checkpoints import Checkpoints
from prefray.driver.finish import finish
from prefray.driver.identity import as_before, contents, differences, with_commits
from prefray.driver.job import Job, prepare_job, with_own_loss
from prefray.driver.online.plan import JUDGE
from prefray.driver.output import Output
from prefray.driver.session import Callback
from prefray.driver.supervise import Supervisor
from prefray.errors import PrefrayError, needs_extra
from prefray.losses import LossFunction
from prefray.online.judges.function import JudgeFunction
from prefray.report.console import say, status
from prefray.report.describe import data_lines, result_lines
from prefray.report.page import write_report
from prefray.report.trackers import tracking
from prefray.storage import Folder


class Result(NamedTuple):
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

    Args:
        config: The path of a YAML file, a dict of the same shape, or a `Config`.
        train_data: A `datasets.Dataset` or a list of rows, in place of `data.train`.
        eval_data: Likewise, in place of `data.eval`.
        loss: Takes a `Comparison` and returns each pair's loss, in place of `loss.type`'s formula.
        judge: A function or a class that scores or compares replies, in place of `judge.path`.
        callbacks: Each gets every update's metrics, and may return True to end the run.

    Raises:
        PrefrayError: For bad input, with a message that names the cause.
    """
    started = time.monotonic()
    settings = with_own_loss(load_config(config), loss)
    # On a cluster it is the nodes that need it, and they say so themselves.
    if settings.trainer.backend == "deepspeed" and not (has_cluster() or find_spec("deepspeed")):
        raise needs_extra("deepspeed", "trainer.backend: deepspeed")
    output = Output(settings.output)
    output.refuse_if_unsafe()
    with output.opened():
        if output.has_run():
            settings = as_before(settings, output.recorded()[0])
        with status("Preparing the data"):
            job = prepare_job(settings, train_data, eval_data, judge)
            found = contents(job, {"custom loss": loss})
        say(*data_lines(job.report))
        refuse_another_run(output, job, found)
        if summary := finished(output, job):
            say(f"The run in {output.name} is already finished")
        else:
            supervisor = Supervisor(job, output, loss, callbacks, started)
            (output.folder / "summary.json").unlink(missing_ok=True)  # The run was made longer.
            identity = output.record(with_commits(job), found)
            say("Starting Ray and loading the models")
            place = (identity, output.folder, output.local, supervisor.state.step)
            with tracking(job.config, *place) as trackers:
                supervisor.callbacks = [*trackers, *callbacks]
                summary = supervisor.run(finish)
    say(*result_lines(summary), f"The model is in {output.name.rstrip('/')}/model")
    say(f"The report is {write_report(output.name)}")
    return Result(summary, output.model)


def refuse_another_run(output: Output, job: Job, found: dict[str, Any]) -> None:
    if not output.has_run():
        return
    config, before = output.recorded()
    if before.get(JUDGE) != found.get(JUDGE) and not (output.folder / "summary.json").exists():
        say("The judge has changed, and the run goes on with the new one")  # As after a repair.
        before[JUDGE] = found.get(JUDGE)
    changes = differences(config, job.config) + [
        f"{name} changed, from {before.get(name)} to {now}"
        for name, now in found.items()
        if before.get(name) != now
    ]
    if changes:
        raise PrefrayError(
            f"the output {output.name} holds a different run: {'; '.join(changes)}."
            " Undo that to resume it, or choose another output"
        )


def finished(output: Output, job: Job) -> dict[str, Any] | None:
    path = output.folder / "summary.json"
    summary = output.read(path.name) if path.exists() else {}
    checkpoints = Checkpoints(output, job.config.checkpoint.keep).steps()
    if max([summary.get("steps", 0), *checkpoints]) > job.steps:
        raise PrefrayError(f"the run in {output.name} is already past update {job.steps}")
    is_over = summary.get("stopped_early") or summary.get("steps") == job.steps
    return summary if is_over else None
