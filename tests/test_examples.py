"""The examples of the Python API, run as they are on a tiny model."""

import json
import math
import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import ray

from prefray import load_config
from tests.cluster.helpers import live_actors
from tests.helpers import read_metrics, text_rows, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
ROOT = Path(__file__).parents[1]


@pytest.fixture
def example(model, tmp_path, monkeypatch, capsys):
    def run(name, *overrides):
        places = [f"model.name={model}", f"output={tmp_path}/out", f"cache_dir={tmp_path}/cache"]
        tuning = ["model.precision=fp32", "train.learning_rate=3e-3"]
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [name, *places, *tuning, *overrides])
        runpy.run_path(f"examples/api/{name}.py", run_name="__main__")
        groups = ray.util.placement_group_table().values()
        assert {group["state"] for group in groups} == {"REMOVED"}
        assert live_actors() == {}
        return capsys.readouterr().out

    return run


def test_custom_loss(example, tmp_path):
    example("custom_loss", "train.batch_size=1", "train.max_steps=12", "train.learning_rate=1e-4")
    lines = read_metrics(tmp_path / "out")
    expected = [max(0, 1 - line["rewards/margins"]) ** 2 for line in lines]
    assert [line["loss"] for line in lines] == pytest.approx(expected, abs=1e-5)
    assert expected[0] == pytest.approx(1) and any(0.01 < value < 0.95 for value in expected)


def test_early_stop(example, tmp_path):
    shown = example("early_stop", "train.learning_rate=5e-4")
    lines = read_metrics(tmp_path / "out")
    *before, last = [line["eval/loss"] for line in lines if "eval/loss" in line]
    assert before == sorted(before, reverse=True) and min(before) >= 0.5 > last
    assert json.loads((tmp_path / "out/summary.json").read_text())["stopped_early"]
    assert f"Stopped after {len(lines)} updates, at a loss of {last:.3f}" in shown


def test_beta_sweep_pays_for_the_reference_once(example, tmp_path):
    assert re.findall(r"scored (\d+)", example("beta_sweep")) == ["48", "0", "0"]
    for beta in (0.03, 0.1, 0.3):
        assert load_config(tmp_path / f"out/{beta}/config.yaml").loss.beta == beta


def test_custom_judge(example, tmp_path):
    example("custom_judge")
    scores = [line["online/score"] for line in read_metrics(tmp_path / "out")]
    assert len(scores) == 4
    assert max(scores) < 0
    sample = json.loads((tmp_path / "out/samples.jsonl").read_text().splitlines()[0])
    assert sample["scores"] == [-len(reply) for reply in sample["replies"]]


def test_iterative_dpo_starts_each_round_level_with_its_reference(example, tmp_path):
    shown = example("iterative_dpo")
    starts = [float(loss) for loss in re.findall(r"pair 0: loss (\S+)", shown)]
    assert starts == pytest.approx([math.log(2)] * 3, abs=1e-4)
    assert (
        len({(tmp_path / f"out/round-{n}/model.safetensors").read_bytes() for n in range(3)}) == 3
    )


def test_audit_and_retrain(example, tmp_path):
    rows = text_rows(1200)
    for row in random.Random(0).sample(rows, 240):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    data = write_jsonl(tmp_path / "noisy.jsonl", rows)
    settings = (f"data.train={data}", "train.batch_size=32", "train.epochs=1")
    shown = example("audit_and_retrain", *settings)
    assert int(re.search(r"(\d+) labels are", shown)[1]) == pytest.approx(240, abs=20)
    assert int(re.search(r"soft_labels.jsonl: accuracy (\d+)%", shown)[1]) > 95
    assert "<svg" in (tmp_path / "out/audit/report.html").read_text()


def test_the_stages_example_shows_a_gain_on_held_out_data(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    faster = ["train.learning_rate=3e-3", "stages.dpo.train.learning_rate=1e-3"]
    faster += ["stages.online.train.max_steps=2", f"model.name={model}", "cache_dir=null"]
    monkeypatch.setattr(sys, "argv", ["stages", *faster])
    runpy.run_path(str(ROOT / "examples/stages.py"), run_name="__main__")
    shown = capsys.readouterr().out
    before, after = map(float, re.search(r"loss from (\S+) to (\S+)", shown).groups())
    assert after < before - 0.3
    assert min(map(int, re.findall(r"accuracy (\d+)%", shown))) > 70
