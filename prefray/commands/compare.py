"""`prefray compare`."""

import json
from typing import Annotated

import typer

import prefray
from prefray.commands.arguments import AsJson
from prefray.console import printable, say


def run(
    outputs: Annotated[
        list[str],
        typer.Argument(metavar="OUTPUT ...", help="Runs' folders. The first is the baseline."),
    ],
    page: Annotated[str, typer.Option(help="Where to write the curves.")] = "compare.html",
    as_json: AsJson = False,
) -> None:
    """Show how runs differ, in their settings and in their held-out results."""
    from prefray.report.compare import UNLIKE_LOSSES, tables

    result = prefray.compare(*outputs, page=page)
    if as_json:
        print(json.dumps(result))
    else:
        for rows in tables(result).values():
            rows = [list(map(printable, row)) for row in rows]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            print(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), "", sep="\n")
        if not result["losses_alike"]:
            print(UNLIKE_LOSSES)
    say(f"The curves are in {page}")
