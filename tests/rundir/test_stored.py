"""A run folder that an earlier release wrote must keep opening, whole.

tests/stored/format-1 has a tiny model, its data, the run stopped after update 3, and the metrics
of the same run when it was not stopped. Never write it again; add a folder for a new format.
"""

import shutil
from pathlib import Path

import pytest

import prefray
from prefray.report.page import write_report
from tests.helpers import read_metrics

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_a_stored_run_resumes_as_it_would_have_gone_on(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / version))
    assert "<svg" in write_report("run").read_text()
    steps = []
    prefray.train("run/config.yaml", callbacks=[lambda line: steps.append(line["step"])])
    assert steps == [4, 5, 6]
    for line, expected in zip(read_metrics(Path("run")), read_metrics(Path()), strict=True):
        for name in expected.keys() - {"time"}:
            assert line[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
