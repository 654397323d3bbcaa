"""The command line: a thin layer over the Python API."""

import json
import sys
import traceback
from typing import Annotated

import typer

import prefray
from prefray.config import load_config
from prefray.console import say
from prefray.errors import PrefrayError
from prefray.errors.redact import redact_tree

app = typer.Typer(
    help="Train language models on preferences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file of settings.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that win over the file's."),
]


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, and write it with its metrics to the output folder."""
    settings = load_config(config, overrides or ())  # First, so a mistake shows before torch loads.
    prefray.train(settings)


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the config, the data and the placement, without loading weights."""
    settings = load_config(config, overrides or ())
    result = prefray.check(settings)
    if as_json:
        print(json.dumps(redact_tree(result)))
    else:
        from prefray.report.check import show_check

        show_check(result)


@app.command()
def audit(config: ConfigFile, overrides: Overrides = None) -> None:
    """Measure how noisy the labels are, and list those to check."""
    settings = load_config(config, overrides or ())
    prefray.audit(settings)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        typer.Option(help="A folder or hub id to evaluate, in place of the run's model."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a saved model on held-out pairs, and its win rate over the starting model."""
    settings = load_config(config, overrides or ())
    result = prefray.evaluate(settings, model=model)
    from prefray.report.describe import eval_line
    from prefray.rundir.output import finite

    print(json.dumps(finite(result)) if as_json else eval_line(result).capitalize())


@app.command()
def report(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's or an audit's folder.")],
) -> None:
    """Write report.html again, also for a run that has not finished."""
    from prefray.report.page import write_report

    say(f"The report is {write_report(output)}")


def main() -> None:
    try:
        app(prog_name="prefray")
    except PrefrayError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except Exception:
        say(traceback.format_exc().rstrip())  # Python's own printing would keep any secret.
        sys.exit(1)
