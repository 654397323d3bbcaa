"""Apply the verdicts in an audit's sheet to the pairs that it was made from.

A line of the sheet is tied to its pair by a key of the pair's text, so the lines may be in any
order, and what a spreadsheet does to the other cells does not matter.
"""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import fsspec
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from prefray.data.containers import BadFile, table_rows
from prefray.data.fields import plain_name
from prefray.data.pairset import PairSet
from prefray.data.table import SIDES
from prefray.errors import PrefrayError, explained

VERDICTS = ("a", "b", "tie", "drop")
DROPPED = "dropped by a verdict"


class Blinded(NamedTuple):
    """How a sheet shows each pair, in a way that does not depend on its label."""

    keys: list[str]
    chosen_is_a: NDArray[np.bool_]


def blinded(pairs: PairSet) -> Blinded:
    prompt, chosen, rejected = (pairs.column(f"{side}_key") for side in SIDES)
    texts = np.stack([prompt, np.minimum(chosen, rejected), np.maximum(chosen, rejected)], axis=1)
    hashes = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in texts.astype("<u8")]
    # The letter keeps a spreadsheet from reading the key as a number.
    keys = [f"p{value:016x}" for value in hashes]
    return Blinded(keys, (chosen < rejected) ^ (np.array(hashes, np.uint64) % 2 == 1))


def corrected(pairs: PairSet, sheet: str) -> tuple[PairSet, dict[str, int]]:
    """Also returns how many pairs were changed in each way. A verdict holds for repeats too."""
    keys, chosen_is_a = blinded(pairs)
    with explained(f"cannot use {sheet} as data.corrections", OSError, PrefrayError):
        found = verdicts_in(sheet, set(keys), skipped_rows(pairs))
    verdicts = np.array([found.get(key, "") for key in keys])
    labels, decided = pairs.column("label"), np.isin(verdicts, ["a", "b"])
    turned = decided & ((verdicts == "a") != chosen_is_a)
    tied, dropped = verdicts == "tie", verdicts == "drop"

    def with_values(name: str, where: NDArray[np.bool_], values: object) -> pa.Array:
        column = pairs.table.pairs[name]
        changed = np.array(column.to_pylist(), object)
        changed[pairs.numbers[where]] = values
        return pa.array(changed, column.type)

    table = pairs.table.with_pairs(
        chosen=with_values("chosen", turned, pairs.column("rejected")[turned]),
        rejected=with_values("rejected", turned, pairs.column("chosen")[turned]),
        label=with_values("label", decided | tied, np.where(tied, 0.5, 1.0)[decided | tied]),
        skipped=with_values("skipped", dropped, DROPPED),
    )
    was_tie = labels == 0.5
    counts = {
        "reversed": turned & ~was_tie,
        "confirmed": (decided & ~turned & ~was_tie) | (tied & was_tie),
        "decided": decided & was_tie,
        "made ties": tied & ~was_tie,
        "dropped": dropped,
    }
    pairs = replace(pairs, table=table, numbers=pairs.numbers[~dropped])
    return pairs, {what: int(mask.sum()) for what, mask in counts.items()}


def skipped_rows(pairs: PairSet) -> set[str]:
    """The audit may have had their pairs, under another limit of length or another template."""
    skipped = np.setdiff1d(np.arange(len(pairs.table)), pairs.numbers)
    return set(map(str, pairs.table.column("row", skipped).to_pylist()))


def verdicts_in(sheet: str, keys: set[str], skipped: set[str]) -> dict[str, str]:
    verdicts: dict[str, str] = {}
    for place, cells in lines_of(sheet):
        key, verdict = cells["pair"].lower(), cells["verdict"].lower().removeprefix("'")
        if verdict not in ("", *VERDICTS):
            raise PrefrayError(
                f"{place} has the verdict {verdict:.40}; it should be a, b, tie, drop or empty"
            )
        if key not in keys and cells.get("row") not in skipped and (key or verdict):
            raise PrefrayError(
                f"it was made from other data: data.train has no pair with the text that {place}"
                " had. Give the data that was audited, read with the same data settings, or"
                " remove that line"
            )
        if verdict and verdicts.setdefault(key, verdict) != verdict:
            raise PrefrayError(f"{place} has another verdict than an earlier line for its pair")
    return verdicts


def lines_of(sheet: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The cells that count are ASCII, so the others may be in any of a spreadsheet's code pages."""

    def is_header(cells: list[str]) -> bool:
        names = list(map(plain_name, cells))
        return names.count("pair") == names.count("verdict") == 1

    with fsspec.open(sheet) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")
        try:
            for place, cells in table_rows(text, is_header):
                yield place, {plain_name(name): cell.strip() for name, cell in cells.items()}
        except BadFile as error:
            raise PrefrayError(
                f"{error.place}: {error}"
                if error.place
                else "it should be an audit's relabel.csv, saved as CSV, with one column named"
                " pair and one named verdict"
            ) from None
