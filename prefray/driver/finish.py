"""The end of a run: the model and the summary."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from prefray.driver.output import SUMMARY
from prefray.driver.session import Session
from prefray.driver.source import Source
from prefray.driver.suspects import write_suspects
from prefray.driver.trainers import Trainers
from prefray.errors import explained
from prefray.report.card import model_card
from prefray.roles.trainer import Trainer
from prefray.storage import Folder, move, remove, staged


def finish(session: Session, source: Source) -> dict[str, Any]:
    """summary.json comes last, and marks the run as finished."""
    job, state = session.job, session.state
    # One process can still be saved if the export fails, and only an open-ended run can go on.
    config = job.config
    if config.checkpoint.every and (config.trainer.is_distributed or config.train.is_open_ended):
        session.checkpoints.save(state, session.crew.trainers)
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
    session.output.write("model/README.md", model_card(job.config, job.policy, summary))
    session.output.sync()
    session.output.write(SUMMARY, summary)
    return summary


def export(session: Session, name: str) -> Folder:
    folder = session.output.folder / name
    export_model(session.crew.trainers, session.job.tokenizer, folder)
    return folder


def export_model(trainers: Trainers, tokenizer: PreTrainedTokenizerBase, folder: Folder) -> None:
    """The folder gets its name only once it is complete."""
    partial = folder.with_name(f"{folder.name}.partial")
    with explained(f"cannot write the model to {folder}", Exception):
        remove(partial)
        try:
            with staged(partial) as local:
                tokenizer.save_pretrained(local)
            trainers.refuse_unseen(partial)
            trainers.store(Trainer.export, partial)
        except Exception:
            remove(partial)  # A full disk needs the room for a checkpoint.
            raise
        remove(folder)
        move(partial, folder.name)
