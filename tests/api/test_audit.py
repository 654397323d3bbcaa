import csv
import json
from pathlib import Path

import numpy as np
import pytest

import prefray
from prefray.api.audit import audit
from prefray.data.text import row_of
from tests.helpers import prepare, read_metrics, text_rows
from tests.rundir.folders import snapshot

pytestmark = pytest.mark.usefixtures("cluster")
FAST = ("train.learning_rate=3e-3", "train.batch_size=16")


def noisy(count):
    """A fifth of the labels are flipped, all by one of the two annotators."""
    flipped = np.random.default_rng(0).random(count) < 0.4 * (np.arange(count) % 2)
    rows = [row | {"annotator": f"a{i % 2}"} for i, row in enumerate(text_rows(count))]
    for index in np.flatnonzero(flipped):
        row = rows[index]
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    return rows, set(np.flatnonzero(flipped).tolist())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_flips_come_first(path, rows, flipped):
    lines = read_lines(path)
    assert sorted(line["row"] for line in lines) == list(range(len(rows)))
    assert all(line.items() >= rows[line["row"]].items() for line in lines)
    assert len(flipped & {line["row"] for line in lines[: len(flipped)]}) > 0.9 * len(flipped)
    return lines


def test_an_audit_finds_the_flips_and_their_verdicts_come_back(config):
    (rows, flipped), settings = noisy(1200), config()
    summary, output = audit(settings, train_data=rows), Path(settings.output)
    assert summary == json.loads((output / "summary.json").read_text())
    assert summary["noise"]["epsilon"] == pytest.approx(0.2, abs=0.04)
    rates = {rate["name"]: rate["epsilon"] for rate in summary["noise"]["annotators"]["rates"]}
    assert rates == pytest.approx({"a0": 0, "a1": 0.4}, abs=0.05)
    lines = assert_flips_come_first(output / "suspects.jsonl", rows, flipped)
    with (output / "relabel.csv").open(encoding="utf-8-sig", newline="") as file:
        sheet = list(csv.DictReader(file))
    assert {int(x["row"]) for x in sheet} == {x["row"] for x in lines if x["score"] > 0.5}
    filled = output.with_name("filled.csv")
    verdicts = (f"{line['pair']},{'ba'[line['a'].endswith('sings')]}\n" for line in sheet)
    filled.write_text("pair,verdict\n" + "".join(verdicts))
    counts = prefray.check(config(f"data.corrections={filled}"), train_data=rows)["data"]
    assert counts["corrections"]["reversed"] == len(flipped & {int(x["row"]) for x in sheet})

    assert "<svg" in (output / "report.html").read_text()

    softened, _ = prepare(str(output / "soft_labels.jsonl"))
    right = [row_of(softened, index)["chosen"].endswith("sings") for index in range(len(softened))]
    assert (len(right), np.mean(right) > 0.97) == (len(rows), True)

    with (output / "relabel.csv").open("a") as file:
        file.write("my verdict")
    before = snapshot(output)
    (output / "suspects.jsonl").unlink()
    assert audit(settings, train_data=rows) == summary
    assert snapshot(output) == before

    with pytest.raises(prefray.PrefrayError, match="holds a different run"):
        audit(settings, train_data=rows[1:])


def test_training_sets_flips_aside_and_lists_them_first(config):
    (rows, flipped), settings = noisy(1200), config(*FAST, "data.eval_share=null")
    summary, output = prefray.train(settings, train_data=rows).summary, Path(settings.output)
    lines = assert_flips_come_first(output / "suspects.jsonl", rows, flipped)
    aside = {line["row"] for line in lines if line["set_aside"]}
    assert len(aside) == summary["noise"]["set_aside"] > 0.9 * len(flipped)
    assert len(aside & flipped) > 0.9 * len(aside)
    assert read_metrics(output)[0]["noise/epsilon"] == pytest.approx(0.2, abs=0.04)


def test_an_online_config_is_refused(config):
    settings = config("online.judge.type=function", "online.judge.path=rewards.py:score")
    with pytest.raises(prefray.PrefrayError, match="an audit needs labelled pairs"):
        audit(settings, train_data=[{"prompt": "p"}])
