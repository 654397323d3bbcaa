import json

import pytest

import prefray
from prefray.config.stages import stages_of
from prefray.report.page import write_report
from tests.helpers import read_metrics, text_rows, write_jsonl

ROWS = text_rows(8)


@pytest.fixture
def staged(model, tmp_path):
    demonstrations = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    pairs = {"train": write_jsonl(tmp_path / "pairs.jsonl", ROWS)}
    online = {"max_new_tokens": 4, "judge": {"type": "classifier", "stage": "reward"}}
    base = {
        "output": tmp_path / "output",
        "cache_dir": tmp_path / "cache",
        "model": {"name": model, "precision": "fp32", "lora": {"rank": 2}},
        "train": {"batch_size": 4, "learning_rate": 1e-2, "warmup": 0},
        "loss": {"type": "dpo"},
        "stages": {
            "sft": {
                "data": {"train": write_jsonl(tmp_path / "demos.jsonl", demonstrations)},
                "loss": {"type": "sft"},
            },
            "reward": {"data": pairs, "model": {"head": "reward"}},
            "dpo": {"data": pairs},
            "online": {"data": pairs, "online": online},
        },
    }
    return lambda *overrides: prefray.load_config(base, overrides)


def test_a_stage_has_the_rest_of_the_config_as_far_as_it_has_use_for_it(staged):
    sft, reward, dpo, online = stages_of(
        staged(
            "reference.workers=2", "loss.beta=0.2", "loss.sft_weight=1", "stages.dpo.loss.beta=0.3"
        )
    )
    assert [stage.start for stage in (sft, reward, dpo, online)] == [None, "sft", "sft", "dpo"]
    assert [stage.config.loss.beta for stage in (reward, dpo, online)] == [1, 0.3, 0.2]
    assert (dpo.config.reference.workers, dpo.config.train.batch_size) == (2, 4)
    assert online.config.output.endswith("output/online")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.dpo.loss.bta=1", "stage dpo: unknown setting loss.bta"),
        ("stages.online.data.train=absent.jsonl", "stage online: .*absent.jsonl"),
        ("stages.sft.loss.type=dpo", "stage sft: .*a demonstration.*loss.type=sft"),
        ("stages.online.online.judge.stage=dpo", "stage online: .*no earlier reward model"),
        ("stages.dpo.output=elsewhere", "stage dpo: output cannot be set"),
        ("stages.dop.loss.beta=1", "there is no stage dop"),
        ("stages.dpo.model.lora.targets=[nope]", "stage dpo: .*nope"),
        ("stages.dpo.trainer.gpus=1", "stage dpo: .*GPU"),
        ("stages.backup={}", "stage backup: .*another name"),
    ],
)
def test_every_stage_is_checked_before_the_first_begins(staged, tmp_path, override, message):
    with pytest.raises(prefray.PrefrayError, match=message):
        prefray.train(staged(override))
    assert not (tmp_path / "output").exists()


def test_check_covers_every_stage_and_other_commands_take_one(staged):
    found = prefray.check(staged())["stages"]
    assert [own["data"]["unit"] for own in found.values()] == [
        *("demonstrations", "pairs", "pairs", "prompts")
    ]
    assert [len(own["placement"]) for own in found.values()] == [1, 1, 2, 3]
    for command in (prefray.evaluate, prefray.audit):
        with pytest.raises(prefray.PrefrayError, match=r"output/sft/config\.yaml"):
            command(staged())


def test_a_reward_stage_may_judge_an_offline_stages_win_rate(staged):
    judged = "stages.dpo.eval.win_rate.judge={type: classifier, stage: reward}"
    found = prefray.check(staged(judged, "stages.dpo.data.eval_share=0.25"))
    assert "judge" in found["stages"]["dpo"]["placement"]


def test_a_folder_of_other_files_is_left_alone(staged, tmp_path):
    (tmp_path / "output/sft").mkdir(parents=True)
    with pytest.raises(prefray.PrefrayError, match="holds no stages"):
        prefray.train(staged())


@pytest.mark.slow
def test_stages_build_on_each_other_resume_and_rerun_only_what_a_change_affects(
    staged, tmp_path, cluster
):
    output, steps = tmp_path / "output", []

    def run(*overrides, stop_after=None):
        def note(line):
            steps.append(line["step"])
            assert len(steps) != stop_after

        steps.clear()
        return prefray.train(staged(*overrides), callbacks=[note])

    with pytest.raises(AssertionError):
        run(stop_after=5)
    assert "Not started" in write_report(str(output)).read_text()
    summary, model = run()
    assert steps == [2, 1, 2]
    assert model == output / "online/model" and (model / "model.safetensors").exists()
    assert summary == json.loads((output / "summary.json").read_text())
    for name, start in [("reward", "sft"), ("dpo", "sft"), ("online", "dpo")]:
        recorded = prefray.load_config(output / name / "config.yaml")
        assert recorded.model.name == str(output / start / "model")
    assert recorded.online.judge.name == str(output / "reward/model")
    page = (output / "report.html").read_text()
    assert all(f'id="run-{name}"' in page for name in summary["stages"])

    run()
    assert steps == []
    before = read_metrics(output / "reward")
    run("stages.reward.train.learning_rate=2e-2")
    assert steps == [1, 2, 1, 2]
    assert sorted(path.name for path in (output / "backup/1").iterdir()) == ["online", "reward"]
    assert read_metrics(output / "backup/1/reward") == before
