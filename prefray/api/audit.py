"""How good are the labels? Each fold is judged by a model trained on the others."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.cluster.connect import connected
from prefray.config import Config, ConfigLike, load_config
from prefray.config.stages import refuse_stages
from prefray.console import say
from prefray.data.groups import Floats
from prefray.driver.supervise import Supervisor
from prefray.errors import PrefrayError
from prefray.noise.estimate import root_mean_square
from prefray.noise.folds import assign_folds, cross_fitted
from prefray.noise.suspects import suspects
from prefray.report.describe import length_line
from prefray.report.noise import audit_lines, noise_lines
from prefray.report.page import write_report
from prefray.report.suspects import write_lines, write_sheet
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.identity import contents
from prefray.rundir.open_run import open_run
from prefray.rundir.output import RECORD, SUMMARY, Output, journals_of
from prefray.spec.run import RunSpec, order_of, prepare_run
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
    with open_run(settings, partial(prepare_run, train_data=train_data), audit_contents) as run:
        spec, output = run.spec, run.output
        folds = assign_folds(spec.train, settings.noise.folds, settings.seed)
        run.record()
        summary = conclude(spec, output, cross_fit(spec, output, folds))
    say(*noise_lines(summary["noise"], length_line(spec.report)), *audit_lines(summary["audit"]))
    say(f"See suspects.jsonl, relabel.csv and soft_labels.jsonl in {output.name}")
    say(f"The report is {write_report(output.name)}")
    return summary


def audit_contents(spec: RunSpec) -> dict[str, Any]:
    """An audit cannot be made longer, as a run can."""
    return contents(spec) | {"command": "audit", "updates": spec.steps}


def without_evaluation(config: Config) -> Config:
    refuse_stages(config)
    if config.online:
        raise PrefrayError("an audit needs labelled pairs, and an online run has only prompts")
    if config.loss.unit != "pairs":
        raise PrefrayError(f"an audit needs a loss of pairs, which {config.loss.type} is not")
    return load_config(config, ["data.eval=[]", "data.eval_share=null", "eval={}"])


def cross_fit(spec: RunSpec, output: Output, folds: NDArray[np.int64]) -> Floats:
    """Each pair's held-out margin, scaled within its fold. A finished fold is kept on disk."""
    names = [f"fold-{fold + 1}" for fold in range(spec.config.noise.folds)]
    if missing := [name for name in names if not output.written.has(f"{name}.json")]:
        with connected():
            for name in missing:
                say(f"Fold {names.index(name) + 1} of {len(names)}")
                work = Output(f"{output.name.rstrip('/')}/{name}")
                found = held_out_margins(spec, work, folds == names.index(name))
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


def held_out_margins(spec: RunSpec, output: Output, held: NDArray[np.bool_]) -> Floats:
    train = spec.train.where(~held)
    order = order_of(train, spec.config)
    config = load_config(spec.config, [f"eval.every={order.steps}"])  # Only at the end.
    spec = replace(spec, config=config, train=train, eval=spec.train.where(held), order=order)
    with output.opened():
        supervisor = Supervisor(spec, output)
        output.record(config, {})
        return supervisor.run(lambda context, _: context.state.margins.astype(float))


def conclude(spec: RunSpec, output: Output, scaled: Floats) -> dict[str, Any]:
    findings = cross_fitted(spec.train, scaled)
    ranked = suspects(spec.train, scaled, findings, held_out=True)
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
    agrees = scaled[spec.train.column("label") != 0.5] > 0
    summary = {
        "data": spec.report,
        "noise": findings.summary(),
        "audit": {
            "folds": spec.config.noise.folds,
            "agreement": float(agrees.mean()) if len(agrees) else None,
            "informative": informed,
            "suspects": likely,
        },
    }
    output.write(SUMMARY, summary)
    return output.summary()
