import csv
import io
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray import PrefrayError
from prefray.data.corrections import blinded, corrected
from prefray.data.text import row_of
from prefray.noise.suspects import Suspect
from prefray.report.suspects import write_sheet
from prefray.rundir.identity import digest
from tests.helpers import prepare, text_rows

ROWS = [
    row | {"uid": f"00{n}", "prompt": f"é{row['prompt']}"} for n, row in enumerate(text_rows(40))
]
PAIRS = prepare(ROWS)[0]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("sheet") / "relabel.csv"


def sheet_of(pairs, path):
    shown = zip(*blinded(pairs), strict=True)
    write_sheet(path, (Suspect(pairs, n, 0.9, 0, True).blind(*own) for n, own in enumerate(shown)))
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def saved(lines, path, encoding="utf-8", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(lines[0]), **dialect)
    writer.writeheader()
    writer.writerows(lines)
    path.write_bytes(text.getvalue().encode(encoding))
    return str(path)


def test_the_sheet_is_the_same_whichever_reply_is_labelled_better(path):
    turned = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in ROWS]
    lines = sheet_of(PAIRS, path)
    assert lines == sheet_of(prepare(turned)[0], path)
    assert 10 < sum(line["a"].endswith("sings") for line in lines) < 30
    assert lines[7]["id"] == "'007"


@given(
    st.lists(st.sampled_from(["a", "B ", "Tie", "drop", ""]), min_size=40, max_size=40),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    st.sampled_from(",;\t"),
)
def test_verdicts_apply_however_the_sheet_was_sorted_and_saved(path, verdicts, encoding, delimiter):
    lines = [line | {"verdict": v} for line, v in zip(sheet_of(PAIRS, path), verdicts, strict=True)]
    mixed = [
        dict(sorted(line.items())) | {"notes": "x"} for line in random.Random(0).sample(lines, 40)
    ]
    pairs, counts = corrected(PAIRS, saved(mixed, path, encoding, delimiter=delimiter))
    expected = [
        (line.get(verdict.strip().lower(), row["chosen"]), 0.5 if verdict == "Tie" else 1)
        for row, line, verdict in zip(ROWS, lines, verdicts, strict=True)
        if verdict != "drop"
    ]
    found = [(row_of(pairs, n)["chosen"], pair.label) for n, pair in enumerate(pairs)]
    assert found == expected
    assert counts["reversed"] == sum(text.endswith("sleeps") for text, _ in expected)
    assert sum(counts.values()) == 40 - verdicts.count("")
    if len(pairs):
        is_changed = sum(counts.values()) > counts["confirmed"]
        assert (digest(pairs) != digest(PAIRS)) == is_changed


def test_a_verdict_follows_its_pair_to_other_rows_and_to_its_repeats(path):
    line = sheet_of(PAIRS, path)[3]
    line["verdict"] = "a" if line["a"].endswith("sleeps") else "b"
    pairs, counts = corrected(prepare([*ROWS[::-1], ROWS[3]])[0], saved([line], path))
    turned = [row_of(pairs, n)["chosen"].endswith("sleeps") for n in range(len(pairs))]
    assert (np.flatnonzero(turned).tolist(), counts["reversed"]) == ([36, 40], 2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[1].update(verdict="first"), "line 3 has the verdict first"),
        (lambda lines: lines[2].update(pair="p0"), "made from other data.*line 4"),
        (lambda lines: lines.extend(lines[0] | {"verdict": v} for v in "ab"), "another verdict"),
        (lambda lines: [line.pop("pair") for line in lines], "should be an audit's relabel.csv"),
    ],
)
def test_a_sheet_that_cannot_be_applied_is_refused(path, edit, message):
    edit(lines := sheet_of(PAIRS, path))
    with pytest.raises(PrefrayError, match=message):
        corrected(PAIRS, saved(lines, path))


def test_a_sheet_is_refused_as_data(path):
    sheet_of(PAIRS, path)
    with pytest.raises(PrefrayError, match=r"give the sheet as data\.corrections"):
        prepare(str(path))
