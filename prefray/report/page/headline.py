"""The top of the page: what was run, and its few numbers that matter."""

from collections.abc import Iterator
from typing import NamedTuple

from prefray.errors.redact import redact
from prefray.report.page.length import length_verdict
from prefray.report.page.read import Run
from prefray.report.page.words import counted, cut, duration, interval, number, percent


class Headline(NamedTuple):
    """One of the figures at the top of the report."""

    title: str
    value: str
    note: str


def facts(run: Run) -> Iterator[str]:
    config = run.config
    yield cut(redact(config.model.name), 100)
    if not run.is_audit:
        yield f"loss {config.loss.type}" + f", beta {config.loss.beta:g}" * (
            config.loss.type != "sft"
        )
    if (rate := config.train.learning_rate) and not run.is_audit:
        yield f"learning rate {rate:g}"
    if data := run.summary.get("data"):
        yield counted(data["pairs"], "prompt" if config.online else run.noun)
    if last := run.last:
        yield f"{counted(last['step'], 'update')} in {duration(last['time'])}"


def tiles(run: Run) -> list[Headline]:
    # An online run's labels are its judge's, and matter less than what the model now writes.
    return [*quality(run), *(drift(run) if run.config.online else labels(run))]


def quality(run: Run) -> Iterator[Headline]:
    found = run.evaluation
    if found.get("win_rate") is not None:
        rate = {end: found[f"win_rate_{end}"] for end in ("low", "high")}
        yield Headline(
            "Win rate over the start", percent(found["win_rate"]), f"95%: {interval(rate)}"
        )
    if found.get("accuracy") is not None:
        note = f"on {counted(found['pairs'], run.noun)}"
        yield Headline("Held-out accuracy", percent(found["accuracy"], 1), note)
    elif "pairs" in found:
        note = f"on {counted(found['pairs'], run.noun)}"
        yield Headline("Held-out loss", number(found.get("loss")), note)
    if run.config.loss.type == "sft" and (ends := run.ends("loss")):
        yield Headline("Training loss", number(ends[1]), f"from {number(ends[0])} at the start")
    if audit := run.summary.get("audit"):
        yield Headline(
            "Agreement", percent(audit["agreement"], 1), "of held-out margins with the labels"
        )


def drift(run: Run) -> Iterator[Headline]:
    titles = {"score": "Judge's score", "kl": "KL, nats a reply", "length": "Tokens a reply"}
    for name, title in titles.items():
        if change := run.change(name):
            yield Headline(title, number(change[1]), f"from {number(change[0])} at the start")


def labels(run: Run) -> Iterator[Headline]:
    if (noise := run.noise).get("determined"):
        value = percent(noise["epsilon"])
        yield Headline("Unexplained label noise", value, f"95%: {interval(noise)}")
        # A taste for length hides from the flip rate, so the one is never shown without the other.
        note = "measured when the run ends"
        if "length" in noise:
            longer = run.summary["data"]["chosen_longer"]
            note = (
                "no lengths differ"
                if longer is None
                else f"the longer reply wins {percent(longer)}"
            )
        yield Headline("Length bias", length_verdict(run).brief, note)
    if run.suspects.rows and noise.get("determined"):
        rows, stride = run.suspects
        count = stride * sum(row["score"] > 0.5 for row in rows)
        exact = run.summary.get("audit", {}).get("suspects", count if stride == 1 else None)
        value = f"About {float(f'{count:.2g}'):,.0f}" if exact is None else f"{exact:,}"
        yield Headline("Suspect labels", value, "more likely wrong than right")
