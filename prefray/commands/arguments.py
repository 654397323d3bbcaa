"""The arguments that several commands take."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from prefray.config import ConfigLike
from prefray.errors import PrefrayError

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG KEY=VALUE",
        help="A YAML file of settings, and settings that win over the file's.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
StepOption = Annotated[
    str | None,
    typer.Option(metavar="N|best", help="An update that the run has kept. By default, its last."),
]


def parsed_step(text: str | None) -> int | Literal["best"] | None:
    if text is None or text.isdecimal():
        return None if text is None else int(text)
    if text != "best":
        raise PrefrayError(f"--step should be an update's number or best, not {text}")
    return "best"


def is_override(argument: str) -> bool:
    """A file's own name may hold an equals sign, as in a sweep's `lr=1e-5/config.yaml`."""
    return bool(re.match(r"-|[\w.-]+=", argument)) and not Path(argument).is_file()


def file_and_overrides(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    if arguments and not is_override(arguments[0]):
        return arguments[0], arguments[1:]
    return None, arguments or []


def config_and_overrides(arguments: list[str] | None) -> tuple[ConfigLike, list[str]]:
    file, overrides = file_and_overrides(arguments)
    return {} if file is None else file, overrides
