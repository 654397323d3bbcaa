import pytest

from prefray import load_config
from prefray.errors import PrefrayError

LLM = ("online.judge.type=llm", "online.judge.name=wise")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["online.samples=1"], "online.samples should be greater than or equal to 2"),
        (["online.judge.label=GOOD"], "label is for a judge of type classifier, not function"),
        (["online.judge.path=rewards.py"], "looks like rewards.py:score"),
        (LLM, "needs judge.url"),
        (["online.engine=transformers", "online.tensor_parallel=2"], "no effect on transformers"),
        (["online.offline_data=pairs.jsonl"], "no effect without online.offline_share"),
        (["online.judge.concurency=2"], r"did you mean online\.judge\.concurrency"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(config, overrides, message):
    with pytest.raises(PrefrayError, match=message):
        config(*overrides)


@pytest.mark.parametrize(
    "setting",
    ["api_key=sk-secret", "api_key_env=sk-secret", "url=http://me:secret@localhost/v1"],
)
def test_a_key_in_the_config_is_refused_and_not_repeated(config, setting):
    with pytest.raises(PrefrayError, match="api_key_env") as refusal:
        config(*LLM, "online.judge.url=http://localhost/v1", f"online.judge.{setting}")
    assert "secret" not in str(refusal.value)


def test_options_have_the_types_in_which_they_are_written(config):
    settings = config("online.judge.options={a: 2, b: [0.5, true], c: 007, d: 1e-3, e: null}")
    assert settings.online.judge.options == {
        "a": 2,
        "b": [0.5, True],
        "c": "007",
        "d": 1e-3,
        "e": None,
    }
    assert load_config(settings) == settings
