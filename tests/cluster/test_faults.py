"""Faults on a real cluster of three worker nodes, which the drill's command injects."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
TOKEN = secrets.token_hex(32)
TERMINATED, HUNG = "driver:step:6:SIGTERM", "trainer-1:step:10:SIGSTOP"
FAULTS = [
    "trainer-0:save:8",
    "trainer-1:step:10",
    "reference-0:step:6",
    "driver:save:12",
    TERMINATED,
    "node:step:10",
    HUNG,
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    results = tmp_path_factory.mktemp("drill") / "results.json"
    command = [sys.executable, "-m", "benchmarks.drill", "--results", results, "--only", *FAULTS]
    environment = os.environ | {"RAY_AUTH_TOKEN": TOKEN}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert results.exists(), done.stdout + done.stderr
    return dict(zip(FAULTS, json.loads(results.read_text()), strict=True))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_changes_nothing(outcomes, fault):
    outcome, log = outcomes[fault], outcomes[fault]["log"]
    assert outcome["felt"], log
    assert outcome["whole"]
    assert "Traceback" not in log
    assert TOKEN not in log
    # Only the loss of the trainer or the driver goes back to a checkpoint.
    assert ("Resuming" in log) == (not fault.startswith("reference"))
    assert ("is saved" in log) == (fault == TERMINATED)
    assert "Update 24/24" in log


def test_a_hung_rank_counts_as_dead(outcomes):
    assert "the trainer gave no answer in 20 s" in outcomes[HUNG]["log"]
