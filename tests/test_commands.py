import json
import math
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import prefray
from prefray import commands
from tests.helpers import (
    assistant,
    make_model,
    make_tokenizer,
    read_metrics,
    text_rows,
    user,
    write_jsonl,
)


@pytest.fixture
def folder(model, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(
        f"output: out\nmodel:\n  name: {model}\n  precision: fp32\ndata:\n  train: pairs.jsonl\n"
    )
    write_jsonl(tmp_path / "pairs.jsonl", text_rows(6))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["prefray", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            commands.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("loss.type=dpo", 0.313262),
        ("loss.type=cdpo loss.epsilon=0.1", 0.413262),
        ("loss.type=ipo", 25),
    ],
)
def test_each_loss_at_h_of_ten(folder, loss, expected):
    """Two models that ignore their input, whose odds of A over B differ by e to the ten."""
    tokenizer = make_tokenizer()
    for name, lead in [("policy", 10), ("reference", 0)]:
        model = make_model("gptj", rotary_dim=4)
        with torch.no_grad():
            model.lm_head.weight.zero_()
            model.lm_head.bias[tokenizer.encode("A")] = lead
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    write_jsonl(folder / "pairs.jsonl", [{"prompt": "Pick:", "chosen": "A", "rejected": "B"}])
    arguments = [
        "train",
        "run.yaml",
        "model.name=policy",
        "reference.name=reference",
        *loss.split(),
    ]
    run = subprocess.run(
        [sys.executable, "-m", "prefray", *arguments], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "Update 1/1" in run.stderr
    (line,) = read_metrics(folder / "out")
    assert math.isclose(line["loss"], expected, rel_tol=1e-5)
    assert AutoModelForCausalLM.from_pretrained("out/model").config.model_type == "gptj"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train absent.yaml", "cannot read absent.yaml"),
        ("train", "model.name is required; output is required"),
        ("train --learning-rate 1e-5", "not --learning-rate (did you mean train.learning_rate?)"),
        ("train --output_dir=out", "not --output_dir (did you mean output?)"),
        ("init train.lr=1", "did you mean train.learning_rate?"),
        ("train run.yaml loss.betta=1", "did you mean loss.beta?"),
        ("train run.yaml data.train=[v2].jsonl", "no data file matches [v2].jsonl"),
        ("check run.yaml data.train=x[/bold].jsonl", "no data file matches x[/bold].jsonl"),
    ],
)
def test_bad_input_gives_one_message_and_a_failing_status(command, arguments, message):
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("Error")) == (1, "", 1)
    assert message in err


def test_version(command):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert command("--version") == (0, f"prefray {project['version']}\n", "")


def test_check_needs_no_file_and_no_output(command, model, folder):
    settings = f"model.name={model}", "data.train=pairs.jsonl"
    before = set(folder.iterdir())
    status, out, _ = command("check", *settings, "--json")
    assert (status, json.loads(out)["data"]["pairs"], set(folder.iterdir())) == (0, 6, before)


@pytest.mark.parametrize("name", ["train", "audit"])
def test_a_file_and_the_command_line_give_the_same_settings(command, folder, monkeypatch, name):
    """Also where the file's name looks like a setting."""
    given, settings = [], ("model.name=m", "data.train=a=b.jsonl", "output=out")
    monkeypatch.setattr(prefray, name, given.append)
    assert command("init", "./lr=1/run.yaml", *settings)[0] == 0
    assert command(name, "lr=1/run.yaml")[0] == command(name, *settings)[0] == 0
    assert given[0].model_dump() == given[1].model_dump()
    assert (given[0].model.name, given[0].data.train[0].path) == ("m", "a=b.jsonl")


def test_init_does_not_replace_a_file(command, folder):
    assert command("init", "seed=1")[0] == 0
    status, _, err = command("init", "seed=2")
    assert (status, "File exists" in err) == (1, True)
    assert prefray.load_config(folder / "prefray.yaml").seed == 1


def test_no_message_or_traceback_shows_a_secret(command, monkeypatch):
    url = "nonsense://me:pw-31337@host/a.jsonl?token=t-31337"
    for override in (f"data.train={url}", f"cache_dir={url}", f"output={url}", url.split("=")[0]):
        status, _, err = command("train", "run.yaml", override)
        assert (status, "31337" in err, "REDACTED" in err) == (1, False, True)

    def fail(settings):
        raise ValueError(f"refused: {settings.online.judge.options['token']}")

    monkeypatch.setattr(prefray, "train", fail)
    status, _, err = command("train", "run.yaml", "online.judge.options.token=t-31337")
    assert (status, "31337" in err, "ValueError: refused: REDACTED" in err) == (1, False, True)


def test_check_prints_one_json_object_and_loads_no_weights(command, folder, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail())
    rows = [
        {"prompt": "Q", "chosen": " red cat", "rejected": " dog"},
        *text_rows(4),
        {"prompt": "Q", "chosen": "a", "rejected": "a"},
    ]
    write_jsonl(folder / "pairs.jsonl", rows)
    status, out, _ = command("check", "run.yaml", "--json", "train.batch_size=2")
    result = json.loads(out)
    data = result["data"]
    assert (status, data["rows"], data["pairs"], data["skipped"]) == (
        0,
        6,
        5,
        {"identical replies": 1},
    )
    assert [data["preview"][0][part] for part in ("prompt", "chosen", "rejected")] == [
        "Q",
        " red cat</s>",
        " dog</s>",
    ]
    assert result["steps"] == 3
    assert result["placement"]["reference"] == {"workers": 1, "device": "cpu", "gpus": 0}
    assert result["memory"]["trainer"]["weights"] == 16 * make_model().num_parameters()
    assert not (folder / "out").exists()


def test_check_marks_the_scored_spans_and_keeps_text_as_text(command, folder):
    chosen = [assistant("[red]one\x1b[2J"), user("more"), assistant("two")]
    write_jsonl(
        folder / "pairs.jsonl",
        [{"prompt": [user("Q")], "chosen": chosen, "rejected": [assistant("no")]}],
    )
    _, out, _ = command("check", "run.yaml")
    assert r"«[red]one\x1b[2J</s>\n»<turn>user\nmore</s>\n<turn>assistant\n«two</s>\n»" in out
    assert "chosen and rejected, as a chat" in out
