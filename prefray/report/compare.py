"""Set runs side by side: their settings, their held-out results and their curves."""

import json
from collections.abc import Iterator, Sequence
from itertools import cycle
from os import PathLike
from typing import Any, NamedTuple, get_args

from prefray.config.names import flat
from prefray.errors import PrefrayError, explained
from prefray.errors.redact import redact, redact_tree
from prefray.report.intervals import difference, mean_of
from prefray.report.learned import HEADLINES, measured, shown
from prefray.report.page import filled
from prefray.report.page.chart import Chart, Colour
from prefray.report.page.figures import curve, joined
from prefray.report.page.read import Run, read_run
from prefray.rundir.record import HELD_OUT, STAGES
from prefray.storage import folder_at, write_whole

TITLE = "prefray comparison"
UNSHOWN = ("output", "cache_dir", "data.date")
CURVES = {
    "Held-out accuracy": "eval/accuracy",
    "Win rate": "eval/win_rate",
    "Training accuracy": "rewards/accuracies",
    "Held-out loss": "eval/loss",
    "Training loss": "loss",
}
UNLIKE_LOSSES = (
    "The losses differ in their formula or constants, such as beta, so they are not compared."
)


class Compared(NamedTuple):
    """A run, under the name that the user gave it, with its held_out.json."""

    name: str
    run: Run
    held_out: dict[str, Any]


def compare(
    *outputs: str | PathLike[str], page: str | PathLike[str] | None = "compare.html"
) -> dict[str, Any]:
    """Return what `prefray compare --json` prints, and write a page with the runs' curves.

    Args:
        outputs: The folders of two runs or more. The others are set against the first.
        page: Where to write the page, or None for no page.
    """
    if len(names := list(dict.fromkeys(map(str, outputs)))) < 2:
        raise PrefrayError("a comparison needs the folders of two runs or more")
    runs = list(map(read, names))
    settings = [settings_of(own.run) for own in runs]
    keys = (
        key for key in dict.fromkeys(key for own in settings for key in own) if key not in UNSHOWN
    )
    values = {key: [own.get(key) for own in settings] for key in keys}
    result = {
        "settings": {key: row for key, row in values.items() if any(v != row[0] for v in row)},
        "runs": [results(own, runs[0]) for own in runs],
        "losses_alike": all(loss_of(own.run) == loss_of(runs[0].run) for own in runs),
    }
    if page:
        write_page(str(page), runs, result)
    return result


def read(name: str) -> Compared:
    with explained(f"cannot compare {name}", Exception):
        if ((folder := folder_at(name)) / STAGES).exists():
            raise ValueError("it holds stages; name the folder of one of them")
        if (run := read_run(folder)).is_audit:
            raise ValueError("it holds an audit, which trains no model")
        has_results = run.summary and (folder / HELD_OUT).exists()
        return Compared(
            redact(name), run, json.loads((folder / HELD_OUT).read_bytes()) if has_results else {}
        )


def settings_of(run: Run) -> dict[str, Any]:
    found = dict(flat(redact_tree(run.config.model_dump(mode="json"))))
    if run.config.model.lora:
        found["model.lora.rank"] = (run.summary.get("setup", {}).get("lora") or {}).get(
            "rank", "default"
        )
    return {key: value for key, value in found.items() if value not in (None, [])} | {
        "model.lora.merge": found.get("model.lora.merge", False)
    }


def loss_of(run: Run) -> object:
    """All that a loss's value depends on, besides the model. `auto` is evaluated as DPO."""
    loss, config = run.config.loss.model_dump(), run.config
    kind = loss["type"].replace("auto", "dpo")
    return (
        loss | {"type": kind},
        config.is_reward,
        config.reference.name,
        config.loss.flip_rate(run.noise),
    )


def results(own: Compared, first: Compared) -> dict[str, Any]:
    found = measured(own.held_out, own.run.evaluation)
    if not found and own.held_out and (loss := mean_of(own.held_out, own.held_out["results"])):
        found = {"measure": "loss", **loss._asdict()}
    paired = None
    if own is not first and own.held_out.get("measure") == first.held_out.get("measure", ""):
        theirs = dict(zip(first.held_out["examples"], first.held_out["results"], strict=True))
        others = [theirs.get(example) for example in own.held_out["examples"]]
        if gap := difference(own.held_out, others):
            shared = sum(other is not None for other in others)
            paired = {"measure": own.held_out["measure"], **gap._asdict(), "shared": shared}
    return {
        "output": own.name,
        "finished": bool(own.run.summary),
        "learned": own.run.learned.get("verdict", "unknown"),
        "result": {k: found[k] for k in ("measure", "value", "low", "high")} if found else None,
        "against_first": paired,
        "loss": own.run.evaluation.get("loss"),
    }


def tables(result: dict[str, Any]) -> dict[str, list[list[str]]]:
    """Each with its header first."""
    runs, alike = result["runs"], result["losses_alike"]
    settings = [[key, *map(setting_words, row)] for key, row in result["settings"].items()]
    rows = [
        ["Run", "Held out (95%)", "Against the first, paired (95%)", *["Loss"] * alike, "Verdict"]
    ]
    for own in runs:
        loss = "" if own["loss"] is None else f"{own['loss']:.4f}"
        verdict = HEADLINES[own["learned"]] + " (not finished)" * (not own["finished"])
        paired = "" if own is runs[0] else gap_words(own["against_first"])
        rows.append([own["output"], result_words(own["result"]), paired, *[loss] * alike, verdict])
    header = ["Setting", *(own["output"] for own in runs)]
    return (
        {"Settings that differ": [header, *settings]} | {"Results": rows}
        if settings
        else {"Results": rows}
    )


def setting_words(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(str(item["path"] if isinstance(item, dict) else item) for item in value)
    return "-" if value is None else str(value)


def result_words(found: dict[str, Any] | None) -> str:
    if not found:
        return "nothing held out"
    value, low, high = (shown(found["measure"], found[end]) for end in ("value", "low", "high"))
    return f"{found['measure']} {value} ({low} to {high})"


def gap_words(gap: dict[str, Any] | None) -> str:
    if not gap:
        return "no shared examples"
    form = "+.3f" if gap["measure"] == "loss" else "+.1%"
    return (
        f"{gap['value']:{form}} ({gap['low']:{form}} to {gap['high']:{form}}) on {gap['shared']:,}"
    )


def charts(runs: Sequence[Compared], losses_alike: bool) -> Iterator[Chart]:
    for title, name in CURVES.items():
        is_loss = name.endswith("loss")
        if losses_alike or not is_loss:
            marks = (
                joined(own.run.series(name), colour, own.name)
                if name.startswith("eval/")
                else curve(own.run.series(name), colour, own.name)[-1]
                for own, colour in zip(runs, cycle(get_args(Colour.__value__)))
            )
            caption = f"{'Lower' if is_loss else 'Higher'} is better."
            yield Chart(title, caption, *marks, shares="" if is_loss else "y")


def write_page(name: str, runs: Sequence[Compared], result: dict[str, Any]) -> None:
    alike = result["losses_alike"]
    parts = {"tables": tables(result), "charts": list(charts(runs, alike))}
    html = filled(
        "compare.html", title=TITLE, count=len(runs), notes=[UNLIKE_LOSSES] * (not alike), **parts
    )
    with explained(f"cannot write {name}", OSError):
        if (
            path := folder_at(name)
        ).exists() and f"<title>{TITLE}<".encode() not in path.read_bytes():
            raise PrefrayError(
                f"{name} is there already, and is no comparison; choose another page"
            )
        write_whole(path, html.encode())
