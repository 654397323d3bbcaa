"""Several runs in turn, each from the last one's policy, in folders of one output."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from prefray.config import Config, load_config
from prefray.config.stages import Stage, in_stage, stages_of
from prefray.console import say, status
from prefray.errors import DifferentRun, PrefrayError
from prefray.report.page import write_report
from prefray.rollout.judges.factory import judge_digest
from prefray.rundir.output import SUMMARY, Output
from prefray.rundir.record import FORMAT, RECORD, STAGES
from prefray.spec.run import RunSpec, prepare_run
from prefray.storage import Folder, fetched, write_whole

type Train = Callable[[Config], tuple[dict[str, Any], Folder]]


def refuse_arguments(**given: object) -> None:
    if found := [name for name, value in given.items() if value is not None]:
        raise PrefrayError(
            f"{found[0]}= cannot be used with stages; set it for a stage in the config"
        )


def rehearse[T](stages: Sequence[Stage], inspect: Callable[[RunSpec], T]) -> dict[str, T]:
    """Inspect each stage's spec, with the first model in place of those yet to be trained."""
    templates: dict[str | None, str | None] = {}
    found = {}
    for stage in stages:
        with in_stage(stage.name):
            tree = stage.settings(None, {"type": "function"}).as_given()
            template = tree["model"].get("chat_template") or templates.get(stage.start)
            tree["model"]["chat_template"] = templates[stage.name] = template
            judge = (lambda prompts, replies: ()) if stage.judge else None
            found[stage.name] = inspect(prepare_run(load_config(tree), judge=judge))
    return found


def train_stages(
    config: Config, train: Train, vet: Callable[[RunSpec], None]
) -> tuple[dict[str, Any], Folder]:
    """`vet` raises if a stage could not start."""
    stages, output = stages_of(config), Output(config.output)
    output.refuse_if_unsafe(STAGES)
    with status("Checking every stage"):
        rehearse(stages, vet)
    summaries: dict[str, Any] = {}
    with output.opened(), ExitStack() as downloads:

        @cache
        def model_of(name: str | None) -> str | None:
            return name and str(
                downloads.enter_context(fetched(output.folder / name / "model", "*"))
            )

        with output.writing():
            record = {"format": FORMAT, "stages": [stage.name for stage in stages]}
            write_whole(output.folder / STAGES, json.dumps(record).encode())
            output.written.remove(SUMMARY)
        for number, stage in enumerate(stages, 1):
            say(f"Stage {number} of {len(stages)}: {stage.name}")
            with in_stage(stage.name):
                settings = stage.settings(model_of(stage.start), {"name": model_of(stage.judge)})
                summaries[stage.name] = train_anew_if_changed(settings, stage, output, train)
        output.write(SUMMARY, {"stages": summaries})
    last = next((stage for stage in reversed(stages) if not stage.config.is_reward), stages[-1])
    say(f"All stages are finished. The model is in {last.config.output}/model")
    say(f"The report of all stages is {write_report(output.name)}")
    return {"stages": summaries}, output.folder / last.name / "model"


def train_anew_if_changed(
    config: Config, stage: Stage, output: Output, train: Train
) -> dict[str, Any]:
    try:
        refuse_another_judge(config, stage)
        return train(config)[0]
    except DifferentRun as error:
        with output.writing():
            place = output.written.back_up(stage.name)
        say(f"The stage runs again, since {error.changes}. Its earlier run is now {place}")
    return train(config)[0]


def refuse_another_judge(config: Config, stage: Stage) -> None:
    """A run by itself may go on with a mended judge, but a stage must follow its reward model."""
    output = Output(config.output)
    if not (stage.judge and config.online and RECORD in output.names()):
        return
    if output.recorded().contents.get("judge") != judge_digest(config.online.judge, None):
        raise DifferentRun("the judge has changed", "its judge has changed")
