"""Write suspects.jsonl at the end of a run."""

import numpy as np

from prefray.driver.context import LoopContext
from prefray.noise.suspects import suspects
from prefray.report.suspects import write_lines


def write_suspects(context: LoopContext) -> None:
    noise, pairs = context.state.noise, context.spec.train
    if not (noise and context.state.opinion):
        return
    ranked = suspects(pairs, noise.log_odds(np.arange(len(pairs))), noise.findings)
    lines = (suspect.line() | {"set_aside": bool(noise.aside[suspect.index])} for suspect in ranked)
    with context.output.new_file("suspects.jsonl") as path:
        write_lines(path, lines)
