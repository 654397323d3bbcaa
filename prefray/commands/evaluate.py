"""`prefray eval`."""

import json
from typing import Annotated

import typer

import prefray
from prefray.commands.arguments import (
    AsJson,
    Settings,
    StepOption,
    config_and_overrides,
    parsed_step,
)
from prefray.config import load_config


def run(
    arguments: Settings = None,
    model: Annotated[
        str | None,
        typer.Option(help="A folder or hub id to evaluate, in place of the run's model."),
    ] = None,
    step: StepOption = None,
    as_json: AsJson = False,
) -> None:
    """Measure a saved model on held-out pairs, and its win rate over the starting model."""
    settings = load_config(*config_and_overrides(arguments))
    number = parsed_step(step)
    result = prefray.evaluate(settings, model=model, step=number)
    from prefray.report.describe import eval_line
    from prefray.rundir.output import finite

    print(
        json.dumps(finite(result))
        if as_json
        else eval_line(result, unit=settings.loss.unit).capitalize()
    )
