import math

import pytest
from safetensors.torch import load_file

import prefray
from tests.driver.online.test_source import kill
from tests.helpers import read_metrics, text_rows
from tests.rollout.helpers import letters

pytestmark = pytest.mark.usefixtures("cluster")
RUN = (
    *("train.batch_size=4", "train.max_steps=7", "train.learning_rate=1e-2", "train.warmup=0"),
    *("loss.type=dpo", "online.max_new_tokens=6", "online.refresh_reference=3"),
)
GIVEN = {"train_data": text_rows(12), "eval_data": text_rows(4, seed=1), "judge": letters}


def test_each_round_starts_level_with_its_reference(config, tmp_path):
    settings = config(*RUN, "eval.every=7")  # A best checkpoint would keep its reference too.
    summary, _ = prefray.train(settings, **GIVEN)
    lines = read_metrics(tmp_path / "output")
    level = [line["step"] for line in lines if abs(line["loss"] - math.log(2)) < 1e-5]
    assert level == [1, 4, 7]
    assert [line["online/staleness"] for line in lines] == [0, 1, 1, 0, 1, 1, 0]
    assert [path.name for path in (tmp_path / "output").glob("reference-*")] == ["reference-step-6"]
    against_the_start = prefray.evaluate(settings, eval_data=GIVEN["eval_data"], judge=letters)
    assert summary["eval"]["loss"] == pytest.approx(against_the_start["loss"], rel=1e-4)


@pytest.mark.slow
def test_a_stop_and_a_lost_reference_change_nothing(config, tmp_path, monkeypatch):
    def run(name, *callbacks):
        settings = config(
            *RUN, "model.lora.rank=2", "online.max_staleness=0", f"output={tmp_path / name}"
        )
        (file,) = prefray.train(settings, callbacks=callbacks, **GIVEN)[1].glob("*.safetensors")
        return load_file(file)

    def interrupt(line):
        assert line["step"] != 4

    whole = run("whole")
    with pytest.raises(AssertionError):
        run("broken", interrupt)
    broken = run("broken", kill("reference", monkeypatch, after=5))
    assert all(whole[name].equal(broken[name]) for name in whole)
