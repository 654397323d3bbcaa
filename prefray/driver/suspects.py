"""Write suspects.jsonl at the end of a run."""

import numpy as np

from prefray.data.groups import Floats
from prefray.driver.context import LoopContext
from prefray.driver.evaluate import policy_scores
from prefray.driver.reference_scores import ReferenceScores
from prefray.model.objective import PairObjective
from prefray.noise.estimate import root_mean_square
from prefray.noise.suspects import suspects
from prefray.report.suspects import write_lines


def write_suspects(context: LoopContext) -> None:
    """Margins come from training itself. Only pairs that it met too early are scored again."""
    noise, train, objective = context.state.noise, context.state.train_reference, context.objective
    if context.spec.config.online or not (noise and isinstance(objective, PairObjective)):
        return
    scaled = np.where(noise.visits > 0, noise.totals / np.maximum(noise.visits, 1), np.nan)
    if (early := noise.met & (noise.visits == 0)).any():
        again = ReferenceScores(train.pairs.where(early))
        again.scores, again.known = train.scores, train.known
        found = objective.compare(*policy_scores(context, again, "Looking for suspects"))
        scaled[early] = in_line_with(scaled[noise.visits > 0], found.margin.numpy())
    ranked = suspects(train.pairs, scaled, noise.final_findings(), held_out=False)
    lines = (suspect.line() | {"set_aside": bool(noise.aside[suspect.index])} for suspect in ranked)
    with context.output.new_file("suspects.jsonl") as path:
        write_lines(path, lines)


def in_line_with(others: Floats, margins: Floats) -> Floats:
    """Margins from after training are higher, so give them the others' mean and spread."""
    if min(len(others), len(margins)) < 2:
        return margins / root_mean_square(margins)
    centred = margins - margins.mean()
    aligned: Floats = others.mean() + others.std() * centred / root_mean_square(centred)
    return aligned
