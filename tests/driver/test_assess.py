import json

import pytest
from typer.testing import CliRunner

import prefray
from prefray.cli import app
from prefray.driver.assess import held_out_job
from prefray.driver.job import prepare_job
from prefray.driver.output import Output
from prefray.errors import PrefrayError
from tests.helpers import text_rows, write_jsonl
from tests.online.helpers import letters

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
    run, output = prepare_job(config(*split)), Output(str(tmp_path / "output"))
    with output.opened():
        output.record(run.config, {})
        job = held_out_job(config(*split, section), None, letters)
    expected = run.eval.column("row").tolist()
    assert job.eval.column("row").tolist() == [p.row for p in job.generation.held_out] == expected


def test_eval_says_what_it_lacks(config, model):
    with pytest.raises(PrefrayError, match=r"no model at .*output/model"):
        prefray.evaluate(config())
    with pytest.raises(PrefrayError, match="nothing to evaluate on"):
        prefray.evaluate(config(), model=str(model))
