"""`prefray init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from prefray.commands.arguments import file_and_overrides
from prefray.config.starter import starter_config
from prefray.console import say
from prefray.errors import explained


def run(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH KEY=VALUE",
            help="The file to write, by default prefray.yaml, and settings to put in it.",
        ),
    ] = None,
) -> None:
    """Write a short config to start from."""
    name, overrides = file_and_overrides(arguments)
    path = Path("prefray.yaml" if name is None else name).expanduser()
    text = starter_config(overrides)
    with explained(f"cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    say(f"Wrote {path}. Edit it, and then run: prefray check {shlex.quote(str(path))}")
