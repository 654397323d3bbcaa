"""Account for every row: what was skipped, cut, tied or repeated, and what the pairs look like."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from prefray.data.conversation import LEFT_OUT, REWRITTEN
from prefray.data.convert import key
from prefray.data.groups import Reply
from prefray.data.pairs import Pair
from prefray.data.pairset import PairSet
from prefray.data.prepare import Input
from prefray.data.table import SIDES
from prefray.data.votes import votes
from prefray.errors import PrefrayError, name_rows

LISTED_ROWS = 1000
PREVIEW_PAIRS = 3
LONGER_LIMIT, LONGER_MODEL = "raise data.max_length", "use a model with more positions"
OTHER_TEMPLATE = "name another template with model.chat_template"
REMEDIES = {
    "prompt too long": LONGER_LIMIT,
    "identical after cutting": LONGER_LIMIT,
    "no shared prompt": "name the prompt's column with data.columns.prompt",
    "no scored token after cutting": LONGER_LIMIT,
    **dict.fromkeys([REWRITTEN, LEFT_OUT, "the chat template refuses it"], OTHER_TEMPLATE),
    "a demonstration": "set loss.type=sft, which trains on demonstrations",
    "a demonstration with no thumb": (
        "name the thumbs' column with data.columns.thumb, or set loss.type=sft for demonstrations"
    ),
    "one reply with a thumb": "set loss.type=kto, which trains on thumbs",
    "a thumbs-down": (
        "set loss.type=kto, which trains on thumbs, or map a label that is no thumb to 1 in"
        " data.columns.votes"
    ),
    "no replies": (
        "name the replies' columns under data.columns (chosen and rejected, responses and"
        " scores, or completion), or train on prompts alone with an online section"
    ),
}


def account(read: Input, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    pairs, table = read.pairs, read.pairs.table
    causes, all_rows = table.pairs["skipped"], table.column("row", np.arange(len(table)))
    skipped = {
        reason: all_rows.filter(pc.equal(causes, reason)).to_numpy()
        for reason in causes.drop_null().unique().to_pylist()
    }
    rows = pairs.column("row")
    kept = {reason: rows[mask] for reason, mask in remarks(pairs).items() if mask.any()}
    lengths = {part: pairs.column(f"{part}_length") for part in SIDES}
    unequal = (lengths["chosen"] != lengths["rejected"]) & (pairs.column("label") != 0.5)
    longer = (lengths["chosen"] > lengths["rejected"])[unequal & (pairs.replies == 2)]
    lengths = {part: lengths[part] for part in SIDES[: 1 + pairs.replies]}
    total = sum(file["rows"] for file in read.files)
    return {
        "rows": total,
        "pairs": len(pairs),
        "rows_lost": total - len(np.unique(rows)),
        "files": read.files,
        "corrections": read.corrections,
        "forms": (pairs.arrow("form") if pairs else table.lines["form"]).unique().to_pylist(),
        "skipped": {reason: len(found) for reason, found in skipped.items()},
        "kept": {reason: len(found) for reason, found in kept.items()},
        "row_numbers": {
            reason: np.unique(found)[:LISTED_ROWS].tolist()
            for reason, found in (skipped | kept).items()
        },
        "tokens": {part: spread(values) for part, values in lengths.items() if len(values)},
        "chosen_longer": float(longer.mean()) if len(longer) else None,
        "preview": [preview(pair, tokenizer) for pair in itertools.islice(pairs, PREVIEW_PAIRS)],
    }


def remarks(pairs: PairSet) -> dict[str, NDArray[np.bool_]]:
    """What is worth knowing about pairs that are trained on."""
    found, noted = votes(pairs), pairs.arrow("remarks").fill_null("")
    kinds = {kind for lines in noted.unique().to_pylist() for kind in lines.splitlines()}
    return {
        "older turns dropped": pairs.column("prompt_cut"),
        "reply cut": pairs.column("chosen_cut") | pairs.column("rejected_cut"),
        "empty prompt": pairs.column("prompt_key") == key([]),
        "tie": found.leanings == 0,
        "duplicate": ~found.first & ~found.disputed,
        "contradictory duplicate": ~found.first & found.disputed,
        **{kind: pc.match_substring(noted, kind).to_numpy() for kind in sorted(kinds)},
    }


def spread(values: NDArray[np.int32]) -> dict[str, float]:
    median, high = np.percentile(values, [50, 95], method="nearest").tolist()
    return {
        "mean": round(float(values.mean()), 1),
        "median": median,
        "p95": high,
        "max": int(values.max()),
    }


def preview(pair: Pair, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The pair as the model reads it. `scored` has the scored spans of each reply's text."""

    def decode(*parts: Any) -> str:
        return tokenizer.decode(np.concatenate(parts).tolist(), clean_up_tokenization_spaces=False)

    prompt = decode(pair.prompt)

    def upto(reply: Reply, end: int | None = None) -> str:
        # Decoded alone, a reply can lose the space that it starts with.
        return decode(pair.prompt, reply.ids[:end])[len(prompt) :]

    def spans(reply: Reply) -> list[list[int]]:
        edges = np.flatnonzero(np.diff(reply.scored, prepend=False, append=False)).tolist()
        return np.reshape([len(upto(reply, edge)) for edge in edges], (-1, 2)).tolist()

    return {
        "row": pair.row,
        "prompt": prompt,
        "chosen": upto(pair.chosen),
        "rejected": upto(pair.rejected),
        "label": max(0.0, pair.label),
        "scored": {"chosen": spans(pair.chosen), "rejected": spans(pair.rejected)},
    }


def reasons(report: dict[str, Any], kind: str) -> list[str]:
    """A line for each reason of a kind, `skipped` or `kept`."""
    rows = report["row_numbers"]
    return [f"{why}: {count} ({name_rows(rows[why], 8)})" for why, count in report[kind].items()]


def data_lines(report: dict[str, Any]) -> Iterator[str]:
    unit = report["unit"]
    parts = [("Data", report, unit), ("Evaluation data", report["eval"], unit)]
    for title, part, items in [*parts, ("Offline data", report.get("offline"), "pairs")]:
        if part:
            forms = "; ".join(part["forms"])
            yield f"{title}: {part['pairs']:,} usable {items} from {part['rows']:,} rows ({forms})"
            if len(part["files"]) > 1:
                yield f"  read: {', '.join(file['name'] for file in part['files']):.500}"
            yield from (f"  skipped, {reason}" for reason in reasons(part, "skipped"))
            yield from (f"  kept, {reason}" for reason in reasons(part, "kept"))
    if counts := report.get("corrections"):
        yield f"Corrections: {', '.join(f'{count:,} {what}' for what, count in counts.items())}"
    if report["eval_pairs"]:
        yield (
            f"{report['train_pairs']:,} {unit} to train on and {report['eval_pairs']:,} to evaluate"
            f" on, of which {report['eval_overlap']:,} have a prompt that is trained on"
        )
    if "thumbs_up" in report:
        yield f"{report['thumbs_up']:.1%} of the thumbs to train on are up"
    if len(report["pairs_per_epoch"]) > 1:
        yield f"Pairs an epoch, by source: {', '.join(map(str, report['pairs_per_epoch']))}"


def refuse_too_many_skipped(
    report: dict[str, Any], max_skipped: float, model_limits: bool = False
) -> None:
    """Stop where nothing is usable, or where so much is lost that a setting must be wrong.

    `model_limits` says that the model's positions, and not the setting, bound the length.
    """
    if report["pairs"] and report["rows_lost"] <= max_skipped * report["rows"]:
        return
    names = f"{', '.join(file['name'] for file in report['files']):.300}"
    if not report["rows"]:
        raise PrefrayError(f"no usable pair in {names}: it has no rows")
    causes = (reason.partition(":")[0] for reason in report["skipped"])
    fixes = list(dict.fromkeys(REMEDIES[cause] for cause in causes if cause in REMEDIES))
    if model_limits:
        fixes = [LONGER_MODEL if fix == LONGER_LIMIT else fix for fix in fixes]
    problem = f"no usable pair in {names}"
    if report["pairs"]:
        problem = f"{report['rows_lost']} of the {report['rows']} rows in {names} would be lost"
        fixes.append(f"raise data.max_skipped from {max_skipped} to accept the loss")
    advice = f". To go on, {' or '.join(fixes)}" if fixes else ""
    raise PrefrayError(f"{problem}. Skipped: {'; '.join(reasons(report, 'skipped'))}{advice}")
