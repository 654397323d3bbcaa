"""How good are the labels? One pass of a frozen model gives a second opinion on each."""

from functools import partial
from typing import Any

from prefray.cluster.connect import connected
from prefray.cluster.placement import Placement, first_pass_needs, precision_for, training_needs
from prefray.config import Config, ConfigLike, load_config
from prefray.config.stages import refuse_stages
from prefray.console import say
from prefray.data.corrections import blinded
from prefray.data.order import by_rows
from prefray.driver.reference_group import ReferenceGroup
from prefray.driver.reference_pass import form_opinion, open_cache, score_all
from prefray.driver.reference_scores import Prefetcher, ReferenceScores
from prefray.errors import ActorLost, PrefrayError
from prefray.noise.opinion import Opinion
from prefray.noise.suspects import suspects
from prefray.report.describe import length_line
from prefray.report.noise import audit_lines, noise_lines
from prefray.report.page import write_report
from prefray.report.suspects import write_lines, write_sheet
from prefray.rundir.identity import contents
from prefray.rundir.open_run import open_run
from prefray.rundir.output import SUMMARY, Output
from prefray.spec.run import SCORING_ROWS, RunSpec, prepare_run

LEAST_IN_SHEET = 50
FILES = {"suspects.jsonl", "soft_labels.jsonl", "relabel.csv"}


def audit(config: ConfigLike, *, train_data: Any = None) -> dict[str, Any]:
    """Estimate how noisy the labels are, and find those most likely wrong.

    Writes suspects.jsonl, soft_labels.jsonl, relabel.csv, summary.json and report.html to the
    output folder, and returns the summary. A stopped audit goes on from the cache. A finished
    one writes only the files that are missing, so verdicts typed into relabel.csv stay.

    Args:
        config: As for `train`. All of `data.train` is audited, and nothing is trained.
        train_data: A list of rows, a Dataset or a DataFrame, in place of `data.train`.

    Raises:
        PrefrayError: For bad input, with a message that names the cause.
    """
    settings = without_evaluation(load_config(config))
    with open_run(settings, partial(prepare_run, train_data=train_data), audit_contents) as run:
        spec, output = run.spec, run.output
        if not (output.summary() and output.names() >= FILES):
            run.record()
            conclude(spec, output, second_opinion(spec))
        summary = output.summary()
    say(*noise_lines(summary["noise"], length_line(spec.report)), *audit_lines(summary["audit"]))
    say(f"See suspects.jsonl, relabel.csv and soft_labels.jsonl in {output.name}")
    say(f"The report is {write_report(output.name)}")
    return summary


def audit_contents(spec: RunSpec) -> dict[str, Any]:
    return contents(spec) | {"command": "audit"}


def without_evaluation(config: Config) -> Config:
    refuse_stages(config)
    if config.online:
        raise PrefrayError("an audit needs labelled pairs, and an online run has only prompts")
    if config.loss.unit != "pairs":
        raise PrefrayError(f"an audit needs a loss of pairs, which {config.loss.type} is not")
    return load_config(config, ["data.eval=[]", "data.eval_share=null", "eval={}"])


def second_opinion(spec: RunSpec) -> Opinion:
    order, opinion = by_rows(spec.train, SCORING_ROWS), Opinion(spec.train)
    replies = ReferenceScores(spec.train, order, has_reference=False, with_states=True)
    with connected():
        for restarts_left in reversed(range(spec.config.cluster.restarts + 1)):
            try:
                read_replies(spec, replies)
                break
            except ActorLost as lost:
                if not restarts_left:
                    raise
                say(f"Going on with new actors, since {lost}")
    form_opinion(opinion, replies)
    return opinion


def read_replies(spec: RunSpec, replies: ReferenceScores) -> None:
    """On the devices that a run's reference would have."""
    config, model = spec.config, spec.models.reference or spec.models.policy
    placement = Placement(training_needs(config), config.cluster)
    if "reference" not in placement.requests:
        needs = first_pass_needs(config, placement.requests["trainer"], placement.nodes)
        placement = Placement([needs], config.cluster)
    with placement.start("reference") as workers:
        precision = precision_for(config.model.precision, workers)
        with open_cache(config.cache_dir, model, precision, workers.locations[0].device) as cache:
            replies.look_up(cache)
            if replies.missing:
                group = ReferenceGroup(workers)
                group.load(model, precision, spec.longest_sequence)
                group.prepare(config.trainer)
                score_all(Prefetcher(group, cache), [replies])


def conclude(spec: RunSpec, output: Output, opinion: Opinion) -> None:
    findings, scaled = opinion.findings, opinion.scaled
    ranked = suspects(spec.train, findings.estimate.slope * scaled, findings)
    likely = sum(suspect.score > 0.5 for suspect in ranked)
    keys, chosen_is_a = blinded(spec.train)
    to_check = (suspect for suspect in ranked[: max(likely, LEAST_IN_SHEET)] if suspect.score)
    sheet = {keys[s.index]: s for s in reversed(list(to_check))}  # A pair's repeats take one line.
    in_sheet = sorted(sheet.values(), key=lambda suspect: -suspect.score)
    in_order = sorted(ranked, key=lambda suspect: suspect.index)
    files = {
        "suspects.jsonl": (write_lines, (suspect.line() for suspect in ranked)),
        "soft_labels.jsonl": (write_lines, (suspect.softened() for suspect in in_order)),
        "relabel.csv": (
            write_sheet,
            (s.blind(keys[s.index], chosen_is_a[s.index]) for s in in_sheet),
        ),
    }
    done = output.names() if output.summary() else set()
    for name, (write, rows) in files.items():
        if name not in done:
            with output.new_file(name) as path:
                write(path, rows)
    if not done:
        agrees = scaled[(spec.train.column("label") != 0.5) & (scaled != 0)] > 0
        found = {
            "agreement": float(agrees.mean()) if len(agrees) else None,
            "informative": findings.estimate.is_informative,
            "suspects": likely,
        }
        output.write(SUMMARY, {"data": spec.report, "noise": findings.summary(), "audit": found})
