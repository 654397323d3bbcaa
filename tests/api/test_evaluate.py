import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import prefray
from prefray.api.evaluate import held_out, recorded
from prefray.commands import app
from prefray.data.pairs import batch_of
from prefray.driver.evaluate import rounding_caveat
from prefray.errors import PrefrayError
from prefray.model.objective import PairObjective, Targets
from prefray.report.describe import eval_line
from prefray.rundir.identity import as_before
from prefray.rundir.output import Output
from prefray.spec.models import locate_models
from prefray.spec.run import prepare_run
from tests.helpers import (
    make_model,
    own_logps,
    prepare,
    random_pairs,
    read_metrics,
    text_rows,
    write_jsonl,
)

JUDGE = "def sings(prompts, replies): return [reply.count('s') for reply in replies]"


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_eval_repeats_what_an_offline_run_measured_of_its_adapter(config, tmp_path):
    (tmp_path / "rewards.py").write_text(JUDGE)
    settings = config(
        *(f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', text_rows(150))}", "model.lora={}"),
        *("data.eval_share=0.5", "train.batch_size=4", "train.learning_rate=1e-2"),
        *(
            f"eval.win_rate.judge.path={tmp_path}/rewards.py:sings",
            "eval.win_rate.max_new_tokens=8",
        ),
    )
    during = prefray.train(settings).summary["eval"]
    assert during["accuracy"] > 0.8 and during["score"] > during["start_score"]
    shown = CliRunner().invoke(app, ["eval", str(tmp_path / "output/config.yaml"), "--json"])
    after = json.loads(shown.stdout)
    assert {name: after[name] for name in during} == pytest.approx(during, abs=1e-4)
    assert after["prompts"] == 75 and after["win_rate_low"] < after["win_rate"]


@pytest.mark.parametrize("section", ["eval.win_rate={}", "online={}"])
def test_eval_holds_out_what_an_offline_run_held_out_though_it_skipped_a_row(
    config, tmp_path, section
):
    rows = [{"prompt": "red", "chosen": " a", "rejected": " a"}, *text_rows(60)]
    split = (f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', rows)}", "data.eval_share=0.2")
    run, output = prepare_run(config(*split)), Output(str(tmp_path / "output"))
    with output.opened():
        output.record(run.config, {})
        pairs, prompts = held_out(config(*split, section), run.models, None)
    expected = run.eval.column("row").tolist()
    assert pairs.column("row").tolist() == prompts.column("row").tolist() == expected


@pytest.mark.usefixtures("cluster")
def test_a_short_run_in_bf16_reports_what_its_export_scores(config, tmp_path):
    rows = text_rows(24, seed=1)
    settings = config(
        *("model.precision=bf16", "train.batch_size=4", "train.learning_rate=2e-6", "eval.every=2"),
        f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', text_rows(16))}",
        f"data.eval={write_jsonl(tmp_path / 'held.jsonl', rows)}",
    )
    result, pairs = prefray.train(settings), list(prepare(rows)[0])
    with torch.no_grad():
        exported = AutoModelForCausalLM.from_pretrained(result.model_path)
        ratios = own_logps(exported, pairs) - own_logps(make_model(), pairs)
    margins = 0.1 * (ratios[:, 0] - ratios[:, 1])
    for found in (result.summary["eval"], prefray.evaluate(settings)):
        assert found["accuracy"] == pytest.approx((margins > 0).double().mean().item())
        assert found["rewards/margins"] == pytest.approx(margins.mean().item(), rel=0.01)
        assert "below_rounding" not in found
    assert "moved too little" in eval_line(read_metrics(tmp_path / "output")[1], "eval/")


@pytest.mark.parametrize(("movement", "below"), [(0, True), (0.05, True), (5, False)])
def test_margins_that_bf16_cannot_measure_are_marked(config, movement, below):
    reference = torch.full((3, 2), -40.0)
    targets = Targets.of(batch_of(random_pairs([(4, 20, 30)] * 3)), reference.numpy())
    logps = reference + torch.tensor([movement, 0])
    assert rounding_caveat(PairObjective(config().loss), logps, targets) == {
        "below_rounding": below
    }


def test_eval_takes_the_commits_that_the_run_recorded(config, tmp_path):
    names = ("model.name=some/policy", "reference.name=some/reference")
    output = Output(str(tmp_path / "output"))
    with output.opened():
        output.record(config(*names, "model.revision=abc", "reference.revision=def"), {})
        given = config(*names), config(*names, "model.revision=v2")
        found, asked = (as_before(settings, recorded(settings)) for settings in given)
    assert (found.model.revision, found.reference.revision) == ("abc", "def")
    assert asked.model.revision == "v2"


def test_eval_says_what_it_lacks(config, model):
    with pytest.raises(PrefrayError, match=r"no model at .*output/model"):
        prefray.evaluate(config())
    with pytest.raises(PrefrayError, match="nothing to evaluate on"):
        prefray.evaluate(config(), model=str(model))


def test_eval_does_not_need_the_training_data(config, tmp_path):
    (tmp_path / "emptied").mkdir()
    path = write_jsonl(tmp_path / "pairs.jsonl", text_rows(5))
    settings = config(f"data.train={tmp_path / 'emptied'}", f"data.eval={path}")
    assert len(held_out(settings, locate_models(settings), None)[0]) == 5
