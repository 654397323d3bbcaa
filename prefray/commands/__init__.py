"""The command line: a thin layer over the Python API, with a file for each command.

A command reads its config before it touches the API, so that a mistake shows before torch loads.
"""

import sys
import traceback

import typer

from prefray.commands import audit, check, evaluate, report, train
from prefray.console import say
from prefray.errors import PrefrayError

app = typer.Typer(
    help="Train language models on preferences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(train.run)
app.command("check")(check.run)
app.command("audit")(audit.run)
app.command("eval")(evaluate.run)
app.command("report")(report.run)


def main() -> None:
    try:
        app(prog_name="prefray")
    except PrefrayError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except Exception:
        say(traceback.format_exc().rstrip())  # Python's own printing would keep any secret.
        sys.exit(1)
