from pathlib import Path

import pytest
from transformers import LlamaConfig

import prefray
from prefray.cluster.hardware import hardware_named
from prefray.report.plan import plan_lines
from tests.helpers import make_tokenizer, text_rows

CONFIGS = Path(__file__).parents[2] / "configs"
SHAPES = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}
GIB = 2**30


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """Plans a shipped config, with only the config.json of a model of Llama 3's shape."""
    folder = tmp_path_factory.mktemp("shapes")
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    rest = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
    for name, sizes in SHAPES.items():
        LlamaConfig(**dict(zip(names, sizes, strict=True)), **rest).save_pretrained(folder / name)
    make_tokenizer().save_pretrained(folder / "8b")

    def plan(name, on, *overrides, **data):
        own = [f"model.name={folder / name.partition('-')[0]}", "data.train=[]", *overrides]
        return prefray.plan(prefray.load_config(CONFIGS / f"{name}.yaml", own), on=on, **data)

    return plan


@pytest.mark.parametrize(
    ("name", "on", "count"), [("8b-one-node", "8xH100", 8), ("70b-four-nodes", "4x8xH100", 32)]
)
def test_the_shipped_configs_score_and_then_train_on_every_gpu(planned, name, on, count):
    found = planned(name, on)
    assert found["fits"] and not found["idle_gpus"]
    assert [(gpu["count"], *gpu["roles"]) for gpu in found["gpus"]] == [
        (count, "reference"),
        (count, "trainer"),
    ]


def test_qlora_holds_a_64000_token_prompt_on_24_gb(planned):
    found = planned("8b-24gb", "1xL4", "data.max_length=65536")
    assert found["fits"] and found["budget"]["offload"] and found["longest_pair"] > 66_000
    assert found["checkpoint_bytes"] == 12 * 41_943_040  # What peft counts for rank 16.


@pytest.mark.parametrize(
    ("on", "overrides", "change"),
    [
        ("8xH100", ["trainer.workers=1"], ["trainer.workers=2"]),
        (
            "1xT4",
            ["trainer.workers=1", "data.max_length=1024"],
            ["model.lora={}", "model.quantize=nf4"],
        ),
    ],
)
def test_a_run_that_does_not_fit_gets_a_change_with_which_it_does(planned, on, overrides, change):
    found = planned("8b-one-node", on, *overrides)
    assert (found["fits"], found["change"]) == (False, change)
    assert "does not fit" in next(plan_lines(found, on))
    assert planned("8b-one-node", on, *overrides, *change)["fits"]


def test_a_generator_and_a_judge_on_the_trainers_gpu_count(planned, model):
    judge = f"online.judge={{type: classifier, name: {model}}}"
    (gpu,) = planned("8b-24gb", "1xH100", judge)["gpus"]
    assert set(gpu["roles"]) == {"trainer", "generator", "judge"}
    assert gpu["roles"]["generator"] > 5 * GIB and gpu["peak"] == sum(gpu["roles"].values())


def test_data_gives_a_range_for_the_time(planned):
    rows = [row | {"prompt": "q" * 1000 + row["prompt"]} for row in text_rows(128)]
    found = planned(
        "8b-one-node", "8xH100", "data.eval_share=null", "cache_dir=null", train_data=rows
    )
    assert found["time"]["flops"] == pytest.approx(8 * 7e9 * 128 * 1020, rel=0.05)
    assert "should take" in "\n".join(plan_lines(found, "8xH100"))


def test_hardware_is_read_in_any_case_and_an_unknown_one_is_refused():
    assert [node.gpus for node in hardware_named("2x8xa100-80gb").nodes] == [8, 8]
    for name in ("8xA100", "0xH100", "", "9999x8xH100"):
        with pytest.raises(prefray.PrefrayError, match=r"should look like|up to 4,096"):
            hardware_named(name)
