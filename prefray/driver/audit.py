"""How good are the labels? Each fold is judged by a model trained on the others."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.cluster.connect import connected
from prefray.config import Config, ConfigLike, load_config
from prefray.data.order import Order
from prefray.data.pairs import Floats
from prefray.driver.checkpoints import Checkpoints
from prefray.driver.claim import claimed
from prefray.driver.identity import contents
from prefray.driver.job import Job, prepare_job
from prefray.driver.output import RECORD, SUMMARY, Output, journals_of
from prefray.driver.supervise import Supervisor
from prefray.errors import PrefrayError
from prefray.noise.estimate import root_mean_square
from prefray.noise.folds import assign_folds, cross_fitted
from prefray.noise.suspects import suspects
from prefray.report.console import say
from prefray.report.describe import length_line
from prefray.report.noise import audit_lines, noise_lines
from prefray.report.page import write_report
from prefray.report.suspects import write_lines, write_sheet
from prefray.storage import remove_if_empty

LEAST_IN_SHEET = 50


def audit(config: ConfigLike, *, train_data: Any = None) -> dict[str, Any]:
    """Estimate how noisy the labels are, and find those most likely wrong.

    Writes suspects.jsonl, soft_labels.jsonl, relabel.csv, summary.json and report.html to the
    output folder, and returns the summary. A stopped audit goes on where it was. A finished
    one writes only the files that are missing, so verdicts typed into relabel.csv stay.

    Args:
        config: As for `train`. All of `data.train` is audited, and evaluation settings are unused.
        train_data: A list of rows, a Dataset or a DataFrame, in place of `data.train`.

    Raises:
        PrefrayError: For bad input, with a message that names the cause.
    """
    settings = without_evaluation(load_config(config))
    with claimed(settings, partial(prepare_job, train_data=train_data), audit_contents) as claim:
        job, output = claim.job, claim.output
        folds = assign_folds(job.train, settings.noise.folds, settings.seed)
        claim.record()
        summary = conclude(job, output, cross_fit(job, output, folds))
    say(*noise_lines(summary["noise"], length_line(job.report)), *audit_lines(summary["audit"]))
    say(f"See suspects.jsonl, relabel.csv and soft_labels.jsonl in {output.name}")
    say(f"The report is {write_report(output.name)}")
    return summary


def audit_contents(job: Job) -> dict[str, Any]:
    """An audit cannot be made longer, as a run can."""
    return contents(job) | {"command": "audit", "updates": job.steps}


def without_evaluation(config: Config) -> Config:
    if config.online:
        raise PrefrayError("an audit needs labelled pairs, and an online run has only prompts")
    data = config.data.model_copy(update={"eval": [], "eval_share": None})
    return config.model_copy(update={"data": data, "eval": type(config.eval)()})


def cross_fit(job: Job, output: Output, folds: NDArray[np.int64]) -> Floats:
    """Each pair's held-out margin, scaled within its fold. A finished fold is kept on disk."""
    names = [f"fold-{fold + 1}" for fold in range(job.config.noise.folds)]
    if missing := [name for name in names if not output.written.has(f"{name}.json")]:
        with connected():
            for name in missing:
                say(f"Fold {names.index(name) + 1} of {len(names)}")
                work = Output(f"{output.name.rstrip('/')}/{name}")
                found = held_out_margins(job, work, folds == names.index(name))
                output.write(f"{name}.json", {"margins": found.tolist()})
                discard(work)
    scaled = np.zeros(len(folds))
    for fold, name in enumerate(names):
        found = np.array(output.read(f"{name}.json")["margins"])
        scaled[folds == fold] = found / root_mean_square(found)
    return scaled


def discard(work: Output) -> None:
    """Remove a fold's checkpoints and records, once its margins are safe."""
    Checkpoints(work, 0).prune(keep=0)
    if RECORD in work.names():
        work.remove_record(*journals_of(work.recorded().config))
    remove_if_empty(work.folder)


def held_out_margins(job: Job, output: Output, held: NDArray[np.bool_]) -> Floats:
    train = job.train.where(~held)
    order = Order(train, job.config)
    at_the_end = job.config.eval.model_copy(update={"every": order.steps})
    config = job.config.model_copy(update={"eval": at_the_end})
    job = replace(job, config=config, train=train, eval=job.train.where(held), order=order)
    with output.opened():
        supervisor = Supervisor(job, output)
        output.record(config, {})
        return supervisor.run(lambda session, _: session.state.margins.astype(float))


def conclude(job: Job, output: Output, scaled: Floats) -> dict[str, Any]:
    findings = cross_fitted(job.train, scaled)
    ranked = suspects(job.train, scaled, findings, held_out=True)
    informed = findings.estimate.is_informative
    likely = sum(suspect.score > 0.5 for suspect in ranked) * informed
    to_check = (suspect for suspect in ranked[: max(likely, LEAST_IN_SHEET)] if suspect.score)
    in_order = sorted(ranked, key=lambda suspect: suspect.index)
    files = {
        "suspects.jsonl": (write_lines, (suspect.line() for suspect in ranked)),
        "soft_labels.jsonl": (write_lines, (suspect.softened(informed) for suspect in in_order)),
        "relabel.csv": (write_sheet, (suspect.line() for suspect in to_check)),
    }
    done = output.names() if output.summary() else set()
    for name, (write, rows) in files.items():
        if name not in done:
            with output.new_file(name) as path:
                write(path, rows)
    if done:
        return output.summary()
    agrees = scaled[job.train.column("label") != 0.5] > 0
    summary = {
        "data": job.report,
        "noise": findings.summary(),
        "audit": {
            "folds": job.config.noise.folds,
            "agreement": float(agrees.mean()) if len(agrees) else None,
            "informative": informed,
            "suspects": likely,
        },
    }
    output.write(SUMMARY, summary)
    return output.summary()
