"""`prefray plan`."""

import json
from typing import Annotated

import typer

import prefray
from prefray.commands.arguments import AsJson, Settings, config_and_overrides
from prefray.config.load import load_to_check
from prefray.console import printable


def run(
    on: Annotated[str, typer.Option(help="The GPUs, such as 1xL4, 8xH100 or 2x8xA100-80GB.")],
    arguments: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a run fits on some GPUs, and how long it takes, from the model's config.json."""
    settings = load_to_check(*config_and_overrides(arguments))
    result = prefray.plan(settings, on=on)
    from prefray.report.plan import plan_lines

    print(json.dumps(result) if as_json else printable("\n".join(plan_lines(result, on))))
