import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from docs import generate
from prefray import Config, PrefrayError, load_config
from prefray.config.names import OTHER_NAMES, keys, suggestion
from prefray.config.starter import starter_config

ROOT = Path(__file__).parents[1]
BASE = {"output": "out", "model": {"name": "m"}, "data": {"train": "pairs.jsonl"}}
TEXT = "output: out\nmodel:\n  name: m\ndata:\n  train: pairs.jsonl\n"


def from_text(tmp_path, text):
    (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.learning_rat=1", "did you mean train.learning_rate?"),
        ("learning_rate=1", "did you mean train.learning_rate?"),
        ("train.lr=1", "did you mean train.learning_rate?"),
        ("model.lora.r=8", "did you mean model.lora.rank?"),
        ("num_train_epochs=2", "did you mean train.epochs?"),
        ("cutoff_len=512", "did you mean data.max_length?"),
        ("data.train.splitt=x", "did you mean data.train.split?"),
        ("loss.type=dop", "loss.type should be one of auto, dpo, cdpo"),
        ("loss.type=cdpo loss.epsilon=0.5", "loss.epsilon should be at least 0 and below 0.5"),
        ("loss.type=cdpo loss.epsilon=-0.1", "loss.epsilon should be at least 0"),
        ("loss.type=cdpo loss.epsilon=some", "loss.epsilon should be auto or a number (got some)"),
        ("loss.type=dpo loss.epsilon=0.1", "loss.epsilon has no effect on dpo"),
        ("loss.gamma=1", "loss.gamma has no effect"),
        ("loss.beta=0", "loss.beta should be greater than 0"),
        ("loss.beta=nan", "loss.beta should be a finite number"),
        ("loss.type=drdpo loss.sft_weight=1", "takes no loss.sft_weight"),
        ("loss.type=simpo reference.name=other", "reference has no effect"),
        ("loss.type=simpo loss.length_average=true", "always averages"),
        ("train.batch_size=2.5", "train.batch_size should be a valid integer"),
        ("train.warmup=100", "train.warmup should be less than 1"),
        ("model.precision=fp16", "model.precision should be 'auto', 'bf16' or 'fp32'"),
        ("model=m", "model should be a section"),
        ("model.name.x=1", "name is not a section"),
        ("data.eval=e.jsonl data.eval_share=0.1", "not both"),
        ("data.train.weight=2", "weights mix several sources"),
        ("cache_dir=s3://bucket/run", "cache_dir should be a folder, not a URL"),
        ("trainer.zero_stage=2", "zero_stage has no effect unless trainer.backend is deepspeed"),
        ("trainer.offload=true", "offload has no effect"),
        ("trainer.gpus=2", "trainer.gpus should be less than or equal to 1"),
        ("epochs", "an override looks like"),
        ("data.train=[[a]", "cannot read the value of data.train"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(PrefrayError, match=re.escape(message)):
        load_config(BASE, overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "output: again\n", "line 6 repeats the key output"),
        (TEXT + "loss:\n  beta: 1\n  beta: 2\n", "line 8 repeats the key beta"),
        (TEXT + "loss:\n\tbeta: 1\n", "line 7"),
        ("- a\n- b\n", "should hold settings"),
        ("", "model.name is required; output is required"),
        (TEXT.encode("utf-16"), "utf-8"),
        ("a: " + "[" * 5000, "cannot read"),
        ("#" * (2 << 20), "too large"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_named(tmp_path, text, message):
    with pytest.raises(PrefrayError, match=message):
        from_text(tmp_path, text)


def test_a_file_as_people_save_it_is_the_clean_one(tmp_path):
    messy = "\ufeff# notes\n---\n" + TEXT + "\nloss:\ntrain:   \n  learning_rate: 1e-6\n"
    assert from_text(tmp_path, messy.replace("\n", "\r\n")) == load_config(
        BASE, ["train.learning_rate=1e-6"]
    )


@given(
    st.sampled_from(
        ["007", "1e5", "no", "2027-01-02", "1:30", "a=b", "a: b", "a #b", "1.10", "[v2] a"]
    )
)
def test_a_name_that_looks_like_something_else_stays_as_typed(name):
    assert load_config(BASE, [f"output={name}"]).output == name


def test_overrides_are_typed_and_leave_the_callers_dict_alone():
    overrides = [
        "train.learning_rate=5e-7",
        "data.shuffle=false",
        "cache_dir=null",
        "data.train=[a, b]",
    ]
    config = load_config(BASE, overrides)
    assert (config.train.learning_rate, config.data.shuffle, config.cache_dir) == (
        5e-7,
        False,
        None,
    )
    assert [source.path for source in config.data.train] == ["a", "b"]
    assert BASE["data"] == {"train": "pairs.jsonl"}


@pytest.mark.parametrize(
    ("loss", "epsilon"),
    [("cDPO", "auto"), ("rdpo", "auto"), ("ipo", 0), ("dpo", None), ("simpo", None)],
)
def test_the_resolved_config_loads_as_itself(tmp_path, loss, epsilon):
    config = load_config(BASE, [f"loss.type={loss}", "train.max_steps=7", "output=null_"])
    assert config.loss.epsilon == epsilon
    assert from_text(tmp_path, yaml.safe_dump(config.model_dump())) == config


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_is_valid(path):
    assert load_config(path).data.train


def test_the_manual_has_every_setting_as_the_schema_does():
    assert generate.page() == generate.PAGE.read_text(), "run: python -m docs.generate"


def test_the_command_line_starts_without_torch_or_ray():
    code = (
        "import sys, prefray.commands; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


SETTINGS = [f"loss.type={name}" for name in ("dpo", "cdpo", "ipo", "simpo")]
SETTINGS += ["train.max_steps=500", "train.epochs=2", "train.epochs=null"]
SETTINGS += ["trainer.backend=deepspeed", "trainer.backend=torch"]


@given(st.lists(st.sampled_from(SETTINGS), max_size=3), st.lists(st.sampled_from(SETTINGS)))
def test_overriding_a_loaded_config_is_like_overriding_its_file(first, second):
    in_turn = load_config(load_config(BASE, first), second)
    assert in_turn.model_dump() == load_config(BASE, first + second).model_dump()


def test_settings_that_are_changed_in_python_outlast_an_override():
    config = load_config(BASE)
    config.train.epochs, config.loss.beta = 3, 0.5
    config = load_config(config, "train.max_steps=9")
    assert (config.train.epochs, config.train.max_steps, config.loss.beta) == (3, 9, 0.5)


def test_an_override_changes_one_place_of_a_yaml_anchor(tmp_path):
    text = "output: o\nmodel: {name: m}\ntrainer: &role {workers: 2}\nreference: *role"
    (tmp_path / "run.yaml").write_text(text)
    config = load_config(tmp_path / "run.yaml", ["trainer.workers=3"])
    assert (config.trainer.workers, config.reference.workers) == (3, 2)


def test_every_other_name_suggests_a_setting_that_exists():
    assert set(OTHER_NAMES) <= set(keys(Config))
    for ours, others in OTHER_NAMES.items():
        assert {suggestion(other) for other in others.split()} == {f" (did you mean {ours}?)"}


@given(st.text(min_size=1))
def test_a_starter_config_reads_back_as_it_was_given(tmp_path_factory, name):
    override = f"model.name={yaml.safe_dump(name, default_style='"', width=float('inf')).strip()}"
    text = starter_config([override, "train.max_grad_norm=null"])
    config = from_text(tmp_path_factory.getbasetemp(), text)
    assert (config.model.name, config.train.max_grad_norm) == (name, None)
