"""The end of a run: the model and the summary."""

from typing import Any

from prefray.driver.session import Session
from prefray.driver.source import Source
from prefray.driver.suspects import write_suspects
from prefray.roles.trainer import Trainer
from prefray.storage import Folder, move, remove, staged


def finish(session: Session, source: Source) -> dict[str, Any]:
    """summary.json comes last, and marks the run as finished."""
    job, state = session.job, session.state
    export(session, "model")
    write_suspects(session)
    assert state.plan
    summary = {
        "steps": state.step,
        "pairs": state.pairs,
        "stopped_early": state.stopped and state.step < job.steps,
        "data": job.report,
        "eval": state.evaluation or None,
        "noise": state.noise.summary(),
        **source.summary(),
        "setup": session.crew.setup | state.plan._asdict(),
    }
    session.output.sync()
    session.output.write("summary.json", summary)
    return summary


def export(session: Session, name: str) -> Folder:
    """The folder gets its name only once it is complete."""
    output = session.output
    partial, folder = output.folder / f"{name}.partial", output.folder / name
    with output.writing():
        remove(partial)
    session.crew.trainers.call(Trainer.export, partial)
    with output.writing():
        with staged(partial) as local:
            session.job.tokenizer.save_pretrained(local)
        remove(folder)
        move(partial, name)
    return folder
