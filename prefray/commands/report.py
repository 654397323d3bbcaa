"""`prefray report`."""

from typing import Annotated

import typer

from prefray.console import say


def run(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's or an audit's folder.")],
) -> None:
    """Write report.html again, also for a run that has not finished."""
    from prefray.report.page import write_report

    say(f"The report is {write_report(output)}")
