"""Write suspects.jsonl at the end of a run."""

import numpy as np

from prefray.driver.evaluate import margins
from prefray.driver.references import Scored
from prefray.driver.session import Session
from prefray.noise.estimate import root_mean_square
from prefray.noise.suspects import suspects
from prefray.report.suspects import write_lines
from prefray.storage import staged


def write_suspects(session: Session) -> None:
    """Margins come from training itself. Only pairs that it met too early are scored again."""
    if session.job.config.online:
        return
    noise, train = session.state.noise, session.state.train
    scaled = np.where(noise.visits > 0, noise.totals / np.maximum(noise.visits, 1), np.nan)
    if (early := noise.met & (noise.visits == 0)).any():
        again = Scored(train.pairs.where(early), has_reference=False)
        again.logps = train.logps[early]
        found = margins(session, again, "Looking for suspects")
        scaled[early] = found / root_mean_square(found)
    ranked = suspects(train.pairs, scaled, noise.findings, held_out=False)
    lines = (suspect.line() | {"set_aside": bool(noise.aside[suspect.index])} for suspect in ranked)
    with session.output.writing(), staged(session.output.folder) as folder:
        write_lines(folder / "suspects.jsonl", lines)
