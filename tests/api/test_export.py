"""What a user does with a finished run: its best step, exports, samples, and comparisons."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import prefray
from tests.helpers import make_model, own_logps, random_pairs, read_metrics, text_rows, write_jsonl
from tests.report.folders import page_of

pytestmark = pytest.mark.usefixtures("cluster")
PAIRS = random_pairs([(9, 5, 7), (3, 8, 2)])
ROWS = text_rows(48)
TURNED = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in text_rows(96, 2)]


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """One that learns and is then taught the opposite, and one whose rate is far too low."""
    folder = tmp_path_factory.mktemp("runs")
    held_out = write_jsonl(folder / "test.jsonl", text_rows(30, seed=1))
    base = {
        "cache_dir": folder / "cache",
        "model": {"name": model, "precision": "fp32"},
        "data": {"train": write_jsonl(folder / "mine.jsonl", ROWS + TURNED), "eval": held_out},
        "train": {"batch_size": 12, "schedule": "constant"},
        "loss": {"type": "dpo"},
    }
    spoilt = ["model.lora.rank=4", "train.learning_rate=1e-2", "checkpoint={every: 1, keep: 1}"]
    still = ["train.learning_rate=1e-7", "loss.beta=0.2", "train.max_steps=4"]
    for name, own in {"spoilt": spoilt, "still": still}.items():
        own = [f"output={folder / name}", "data.shuffle=false", "eval.every=4", *own]
        prefray.train(prefray.load_config(base, own))
    return folder


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_the_best_step_is_kept_and_can_be_exported_and_evaluated(runs, model, tmp_path):
    run = runs / "spoilt"
    assert summary_of(run)["best_step"] == 4 and summary_of(run)["learned"]["verdict"] == "worse"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-12", "step-4"]
    found = prefray.evaluate(run / "config.yaml", step="best")
    assert found["loss"] == pytest.approx(read_metrics(run)[3]["eval/loss"], rel=1e-4)

    assert prefray.export(run, tmp_path / "adapter", step="best")["is_adapter"]
    prefray.export(run, tmp_path / "merged", step=4, merge=True)
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter"
    )
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(own_logps(merged, PAIRS), own_logps(adapted, PAIRS))
    card = (tmp_path / "merged/README.md").read_text()
    assert all(part in card for part in ("`mine.jsonl`", "update 4", "alpha: 8", "- down_proj"))
    assert str(runs) not in card and str(model) not in card


def test_the_last_step_is_the_same_from_its_checkpoint_and_from_the_model(runs, tmp_path):
    without = shutil.copytree(runs / "spoilt", tmp_path / "without")
    shutil.rmtree(without / "checkpoints")
    for name, run in {"a": runs / "spoilt", "b": without}.items():
        prefray.export(run, tmp_path / name, merge=True, dtype="bf16")
    a, b = (AutoModelForCausalLM.from_pretrained(tmp_path / n, dtype="auto") for n in "ab")
    assert {weight.dtype for weight in a.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_an_export_says_how_much_a_narrower_type_rounds_away(config, tmp_path, capfd):
    make_model().bfloat16().save_pretrained(
        base := shutil.copytree(config().model.name, tmp_path / "base")
    )
    settings = config(f"model.name={base}", "loss.type=simpo", "train.learning_rate=1e-6")
    prefray.train(settings, train_data=ROWS)
    assert prefray.export(settings.output, tmp_path / "wide")["rounded_away"] == 0
    assert prefray.export(settings.output, tmp_path / "narrow", dtype="bf16")["rounded_away"] > 0.9
    assert "bf16 rounds away" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("run", "folder", "step", "message"),
    [
        ("spoilt", "new", 5, "has not kept update 5. It has 4, 12"),
        ("spoilt", "still", None, "is not empty"),
        ("cache", "new", None, "holds no run"),
    ],
)
def test_what_cannot_be_exported_is_refused(runs, run, folder, step, message):
    with pytest.raises(prefray.PrefrayError, match=message):
        prefray.export(runs / run, runs / folder, step=step)
    assert not (runs / "new").exists()


def test_samples_are_the_greedy_replies_of_the_start_and_of_the_export(runs, model):
    samples, tokenizer = (
        summary_of(runs / "spoilt")["samples"],
        AutoTokenizer.from_pretrained(model),
    )
    assert len(samples) == 4 and all(sample["held_out"] for sample in samples)
    for when, folder in {"before": model, "after": runs / "spoilt/model"}.items():
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        for sample in samples:
            ids = tokenizer(sample["prompt"], return_tensors="pt").input_ids
            written = loaded.generate(ids, max_new_tokens=sample[when]["tokens"])[0, ids.shape[1] :]
            assert tokenizer.decode(written, skip_special_tokens=True) == sample[when]["text"]
    assert "Before and after" in page_of(runs / "spoilt").text


def test_a_run_that_learned_nothing_says_so_first(runs):
    assert summary_of(runs / "still")["learned"]["verdict"] == "nothing"
    text = page_of(runs / "still").text
    assert text.index("The model learned nothing") < text.index("Held-out accuracy")


def test_a_comparison_pairs_the_results_and_leaves_unlike_losses_out(runs, tmp_path):
    found = prefray.compare(runs / "still", runs / "spoilt", page=tmp_path / "page.html")
    assert found["settings"]["loss.beta"] == [0.2, 0.1] and "seed" not in found["settings"]
    accuracies = [summary_of(runs / name)["eval"]["accuracy"] for name in ("still", "spoilt")]
    gap = found["runs"][1]["against_first"]
    assert (gap["value"], gap["shared"]) == (pytest.approx(accuracies[1] - accuracies[0]), 30)
    page = (tmp_path / "page.html").read_text()
    assert not found["losses_alike"] and "Held-out accuracy" in page and "Held-out loss" not in page

    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(prefray.PrefrayError, match="is no comparison"):
        prefray.compare(runs / "still", runs / "spoilt", page=tmp_path / "mine.html")
