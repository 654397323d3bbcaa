"""The command line: a thin layer over the Python API, with a file for each command.

A command reads its config before it touches the API, so that a mistake shows before torch loads.
"""

import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from prefray.commands import audit, check, compare, evaluate, export, init, plan, report, train
from prefray.console import say
from prefray.errors import PrefrayError

app = typer.Typer(
    help="Train language models on preferences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
OWN_ERRORS = {"ignore_unknown_options": True}
"""So that another tool's `--learning_rate` gets the name of our setting as a suggestion."""
app.command("init", context_settings=OWN_ERRORS)(init.run)
app.command("train", context_settings=OWN_ERRORS)(train.run)
app.command("check", context_settings=OWN_ERRORS)(check.run)
app.command("audit", context_settings=OWN_ERRORS)(audit.run)
app.command("eval", context_settings=OWN_ERRORS)(evaluate.run)
app.command("plan", context_settings=OWN_ERRORS)(plan.run)
app.command("export")(export.run)
app.command("compare")(compare.run)
app.command("report")(report.run)


@app.callback(invoke_without_command=True)
def options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show_version:
        print(f"prefray {version('prefray')}")
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="prefray")
    except PrefrayError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except Exception:
        say(traceback.format_exc().rstrip())  # Python's own printing would keep any secret.
        sys.exit(1)
