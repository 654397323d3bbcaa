"""What a run's numbers mean, in plain words, with the warnings first."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from prefray.report.page.length import length_verdict
from prefray.report.page.read import Run
from prefray.report.page.words import counted, cut, interval, number, percent

LOST_NATS, LOST_NATS_A_TOKEN = 1.0, 0.1
GROWTH, LEAST_TOKENS_GAINED = 1.5, 4


class Finding(NamedTuple):
    """One thing that the report tells its reader about the run."""

    headline: str
    detail: str
    warns: bool = True


def findings(run: Run) -> list[Finding]:
    model, labels = (growth, displacement, decline), (noise, length_bias, annotators, ceiling)
    checks = (ending, *model, *labels, data)
    return sorted((found for check in checks for found in check(run)), key=lambda f: not f.warns)


def ending(run: Run) -> Iterator[Finding]:
    where = f"Its record ends at update {run.last['step']:,}. " if run.last else ""
    if not run.summary:
        yield Finding(
            f"This {'audit' if run.is_audit else 'run'} has not finished.",
            f"{where}If it was stopped, the same command resumes it.",
        )
    elif run.summary.get("stopped_early"):
        yield Finding("A callback ended this run early.", where, warns=False)


def growth(run: Run) -> Iterator[Finding]:
    before, after = run.change("length") or (0, 0)
    if after >= max(GROWTH * before, before + LEAST_TOKENS_GAINED):
        yield Finding(
            "Replies grew much longer.",
            f"They went from {number(before)} to {number(after)} tokens. Read the samples, since"
            " length alone can raise a judge's score.",
        )


def noise(run: Run) -> Iterator[Finding]:
    if not (found := run.noise) or (run.config.online and not found["determined"]):
        return
    if not found["determined"]:
        headline = "The share of wrong labels is not determined."
        detail = "There are too few pairs, or the model sees too little in them."
    elif found["low"] == 0:
        headline = "The labels show no clear noise."
        detail = f"At most {percent(found['high'])} look flipped."
    else:
        headline = f"About {percent(found['epsilon'])} of the labels look flipped."
        detail = "That includes what the model cannot see."
    detail = f"{detail} {length_verdict(run).sentence}".strip()
    if aside := found.get("set_aside") if run.summary else None:
        detail += f" Training set aside or reversed {counted(aside, 'label')}."
    yield Finding(headline, detail, warns=False)


def ceiling(run: Run) -> Iterator[Finding]:
    found = run.noise
    same_source = run.config.data.eval_share and "accuracy" in run.evaluation
    if same_source and found.get("determined") and found["low"]:
        yield Finding(
            "The held-out labels are just as noisy.",
            f"So accuracy on them may stop near {percent(1 - found['epsilon'])}, and their loss may"
            " rise as the model grows surer.",
            warns=False,
        )


def length_bias(run: Run) -> Iterator[Finding]:
    length = run.noise.get("length")
    if not length or not (side := length["favours"]):
        return
    corrected = length.get("offset") is not None
    rate = length[f"toward_{side}"]
    yield Finding(
        f"The labels favour {side} replies.",
        f"{percent(rate['epsilon'])} (95%: {interval(rate)}) are flipped toward the {side} one. "
        + (
            "Training corrected for that."
            if corrected
            else "Unless that is wanted, train with noise.correct_length_bias=true."
        ),
        warns=not corrected,
    )


def annotators(run: Run) -> Iterator[Finding]:
    found = run.noise.get("annotators")
    if not found or not found["differ"]:
        return
    worst, best = found["rates"][0], found["rates"][-1]
    detail = (
        f"About {percent(worst['epsilon'])} of the labels from {cut(worst['name'], 40)} look"
        f" flipped, against {percent(best['epsilon'])} from the best."
    )
    if wrong := sum(rate["low"] > 0.5 for rate in found["rates"]):
        verb = "is" if wrong == 1 else "are"
        yield Finding(f"{counted(wrong, 'annotator')} {verb} mostly wrong.", detail)
    else:
        yield Finding("The annotators differ.", detail, warns=False)


def displacement(run: Run) -> Iterator[Finding]:
    config = run.config
    first, last = run.ends("rewards/chosen") or (0, 0)
    if config.uses_reference and not config.reference.name:
        first = 0  # The model starts as its own reference.
    lost = (first - last) / config.loss.beta
    averaged = config.loss.length_average or not config.uses_reference
    if not config.is_reward and lost > (LOST_NATS_A_TOKEN if averaged else LOST_NATS):
        yield Finding(
            "Chosen replies lost probability.",
            f"They fell by {number(lost)} nats a {'token' if averaged else 'reply'}. Some fall is"
            " usual, but read what the model writes. A lower learning rate or loss.sft_weight"
            " holds them up.",
        )


def decline(run: Run) -> Iterator[Finding]:
    if not (accuracies := run.series("eval/accuracy")):
        return
    (step, best), (_, last) = max(accuracies, key=lambda point: point[1]), accuracies[-1]
    standard_error = math.sqrt(last * (1 - last) / run.evaluations[-1]["eval/pairs"])
    if best - last > max(2 * standard_error, 0.01):
        yield Finding(
            "Held-out accuracy fell.",
            f"It was {percent(best, 1)} at update {step:,} and is now {percent(last, 1)},"
            " so a shorter run may be better."
            + " prefray export --step best writes that model."
            * (run.summary.get("best_step") == step),
        )


def data(run: Run) -> Iterator[Finding]:
    report = run.summary.get("data", {})
    if skipped := report.get("skipped"):
        reasons = "; ".join(f"{cut(why, 80)}: {count:,}" for why, count in skipped.items())
        yield Finding("Some of the data was skipped.", f"{reasons.capitalize()}.", warns=False)
    if overlap := report.get("eval_overlap"):
        yield Finding(
            "The evaluation is not fully held out.",
            f"{overlap:,} of its {report['eval_pairs']:,} have a prompt that is trained on.",
        )
