import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.report.suspects import write_sheet


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheet") / "relabel.csv"

    def read_back(text):
        write_sheet(path, [{"row": 3, "score": 0.5, "prompt": "p", "a": text}])
        with path.open(encoding="utf-8-sig", newline="") as file:
            (row,) = csv.DictReader(file)
        assert (row["row"], row["prompt"], row["verdict"]) == ("3", "p", "")
        return row["a"]

    return read_back


@pytest.mark.parametrize(
    "text", ["=1+1", " \n=A1", "+x", "- item", "@SUM(A1)", "\tx", "007", "1/2", "1e5", "TRUE", "'a"]
)
def test_what_a_spreadsheet_would_interpret_is_marked_as_text(cell, text):
    assert cell(text) == f"'{text}"


@given(st.text())
def test_any_text_stays_in_its_own_cell(cell, text):
    assert cell(f"So {text}") == f"So {text}"


def test_a_text_too_long_for_a_cell_is_cut_and_says_so(cell):
    found = cell("a" * 40_000)
    assert (len(found) < 32_767, found[-5:]) == (True, "[cut]")
