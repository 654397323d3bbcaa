"""Whose an output is, and what its records hold. None of this needs Ray."""

import json
from functools import partial
from pathlib import Path

import pytest
import xxhash

import prefray
from prefray.report.page import write_report
from prefray.rundir.identity import contents
from prefray.rundir.open_run import open_run
from prefray.rundir.output import Output
from prefray.spec.run import prepare_run
from tests.report.folders import summary
from tests.rundir.folders import snapshot

PROMPTS = [{"prompt": "red"}, {"prompt": "blue"}]
JUDGE = "import words\n\ndef score(prompts, replies, **options): ..."


def opened(settings, finish=False):
    with open_run(settings, partial(prepare_run, train_data=PROMPTS), contents) as found:
        found.record()
        found.output.append("metrics.jsonl", [{"step": 1, "time": 1}])
        if finish:
            found.output.write("summary.json", summary())


@pytest.fixture
def online(config, tmp_path):
    (tmp_path / "rewards.py").write_text(JUDGE)
    return partial(config, f"online.judge.path={tmp_path}/rewards.py:score")


@pytest.mark.parametrize("record", ["{}", "[1]", "notes", '{"format": 1}', '{"format": "csv"}'])
@pytest.mark.parametrize(
    "command", [prefray.train, prefray.audit, lambda c: write_report(c.output)]
)
def test_a_folder_with_the_users_own_run_json_is_left_alone(config, tmp_path, record, command):
    output = tmp_path / "output"
    for name in ("run.json", "config.yaml", "wandb/log", "tensorboard/events", "metrics.jsonl"):
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text(record * (name != "metrics.jsonl"))
    before = snapshot(output)
    with pytest.raises(prefray.PrefrayError, match=r"cannot (read the run|make a report)"):
        command(config("data.train=typo.jsonl"))
    assert snapshot(output) == before


def test_a_failed_start_removes_nothing_that_was_there(config, tmp_path):
    output = Output(config().output)
    output.folder.mkdir()
    with pytest.raises(prefray.PrefrayError, match="no data file"):
        prefray.train(config("data.train=typo.jsonl"))
    assert output.folder.exists()

    output.record(config(), {})  # As left by a run that was killed before its first update.
    (output.folder / "wandb").mkdir()
    (output.folder / "wandb/log").write_text("mine")
    before = snapshot(output.folder)
    with pytest.raises(prefray.PrefrayError, match="no data file"):
        prefray.train(config("data.train=typo.jsonl"))
    assert snapshot(output.folder) == before


def test_a_journal_is_cut_at_the_end_of_a_line_and_the_rest_is_kept(tmp_path):
    text = b"first\nsecond, made longer\nthird\n"
    for size in range(len(text) + 2):
        output = Output(str(tmp_path / str(size)))
        output.folder.mkdir()
        (output.folder / "pairs.jsonl").write_bytes(text)
        output.local = output.folder
        output.rewind("pairs.jsonl", size)
        found = snapshot(output.folder)
        end = min(end for end in (0, 6, 26, 32) if end >= min(size, 32))
        assert found["pairs.jsonl"] == text[:end]
        assert found.get("backup/1/pairs.jsonl", b"") == text[end:]


def test_no_file_has_a_secret_and_a_new_key_is_the_same_run(online, tmp_path, capfd):
    def settings(secret, scale=2):
        options = f"{{api_key: k-{secret}, scale: {scale}, at: 'https://me:p-{secret}@host/'}}"
        return online(f"online.judge.options={options}")

    opened(settings("31337"), finish=True)
    opened(settings("42424"))
    write_report(str(tmp_path / "output"))
    written = b"".join(snapshot(tmp_path / "output").values()).decode() + capfd.readouterr().err
    assert "scale: 2" in written
    assert "-31337" not in written and "-42424" not in written
    with pytest.raises(prefray.PrefrayError, match="the judge changed"):
        opened(settings("31337", scale=3))
    with pytest.raises(prefray.PrefrayError, match=r"online\.judge\.options\.api_key has REDACTED"):
        opened(prefray.load_config(tmp_path / "output/config.yaml"))


def test_a_judge_counts_by_the_files_that_it_imports_too(online, tmp_path):
    (tmp_path / "words.py").write_text("GOOD = ['red']")
    opened(online(), finish=True)
    opened(online())
    (tmp_path / "words.py").write_text("GOOD = ['blue']")
    with pytest.raises(prefray.PrefrayError, match="the judge changed"):
        opened(online())


def test_a_finished_run_of_format_1_opens_with_a_new_key_and_loses_the_old_one(online, tmp_path):
    settings = online("online.judge.options.api_key=k-31337")
    opened(settings, finish=True)
    path = Path(settings.output, "run.json")
    record, judge = json.loads(path.read_text()), settings.online.judge
    now = record["contents"]
    parts = ("function", (JUDGE.encode(), "score"), None, judge.criteria, json.dumps(judge.options))
    released = {
        "the command": "train",
        "the model's weights": now["model"],
        "the reference's weights": now["reference"],
        "the training data": f"2 pairs, {now['train']['digest']}",
        "the sources' shares": [],
        "the judge": xxhash.xxh3_128_hexdigest(repr(parts).encode()),
        "the prompts' rows": now["prompts"],
    }
    old = prefray.load_config(settings, ["train.learning_rate=1e-6", "data.eval_share=null"])
    stored = {"format": 1, "contents": released, "config": old.model_dump(mode="json")}
    path.write_text(json.dumps(record | stored))
    with pytest.raises(prefray.PrefrayError, match="the judge changed"):
        opened(online("online.judge.options={api_key: k-31337, scale: 2}"))
    opened(online("online.judge.options.api_key=k-42424"))
    assert "31337" not in path.read_text()
