"""Several runs in turn, each from the last one's policy, in folders of one output."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from prefray.config import Config, load_config
from prefray.config.stages import Stage, in_stage, stages_of
from prefray.console import say, status
from prefray.errors import DifferentRun, PrefrayError
from prefray.report.page import write_report
from prefray.rundir.output import SUMMARY, Output
from prefray.rundir.record import FORMAT, STAGES
from prefray.spec.run import RunSpec, prepare_run
from prefray.storage import Folder, fetched, write_whole

type Train = Callable[[Config], tuple[dict[str, Any], Folder]]


def refuse_arguments(**given: object) -> None:
    if found := [name for name, value in given.items() if value is not None]:
        raise PrefrayError(
            f"{found[0]}= cannot be used with stages; set it for a stage in the config"
        )


def rehearsed(stages: Sequence[Stage]) -> Iterator[tuple[str, RunSpec]]:
    """Each stage's spec, with the first model for those that are yet to be trained."""
    templates: dict[str | None, str | None] = {}
    for stage in stages:
        with in_stage(stage.name):
            tree = stage.settings(None, {"type": "function"}).as_given()
            template = tree["model"].get("chat_template") or templates.get(stage.start)
            tree["model"]["chat_template"] = templates[stage.name] = template
            judge = (lambda prompts, replies: ()) if stage.judge else None
            yield stage.name, prepare_run(load_config(tree), judge=judge)


def train_stages(config: Config, train: Train) -> tuple[dict[str, Any], Folder]:
    stages, output = stages_of(config), Output(config.output)
    output.refuse_if_unsafe(STAGES)
    with status("Checking every stage"):
        list(rehearsed(stages))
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
                if must_merge(stage, stages, output):
                    settings = load_config(settings, ["model.lora.merge=true"])
                summaries[stage.name] = train_anew_if_changed(settings, stage.name, output, train)
        output.write(SUMMARY, {"stages": summaries})
    last = next((stage for stage in reversed(stages) if not stage.config.is_reward), stages[-1])
    say(f"All stages are finished. The model is in {last.config.output}/model")
    say(f"The report of all stages is {write_report(output.name)}")
    return {"stages": summaries}, output.folder / last.name / "model"


def must_merge(stage: Stage, stages: Sequence[Stage], output: Output) -> bool:
    """A later stage starts from a whole model, and an adapter's base must be a lasting folder."""
    base_is_a_copy = stage.start and not isinstance(output.folder, Path)
    is_built_on = any(later.start == stage.name for later in stages)
    return bool(stage.config.model.lora and (is_built_on or base_is_a_copy))


def train_anew_if_changed(
    config: Config, name: str, output: Output, train: Train
) -> dict[str, Any]:
    try:
        return train(config)[0]
    except DifferentRun as error:
        with output.writing():
            place = output.written.back_up(name)
        say(f"The stage runs again, since {error.changes}. Its earlier run is now {place}")
    return train(config)[0]
