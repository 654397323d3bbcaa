"""`prefray export`."""

from typing import Annotated, Literal

import typer

import prefray
from prefray.commands.arguments import StepOption, parsed_step


def run(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's folder.")],
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    step: StepOption = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Add a LoRA adapter into its base.")
    ] = False,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"], typer.Option(help="Of every weight.")
    ] = "fp32",
) -> None:
    """Write the model of any step that a run has kept. It needs no cluster."""
    number = parsed_step(step)
    prefray.export(output, folder, step=number, merge=merge, dtype=dtype)
