import pytest
from transformers import LlamaConfig

from prefray.model.source import locate
from prefray.rundir.identity import as_before
from prefray.spec.defaults import default_rate
from prefray.spec.run import prepare_run
from tests.helpers import text_rows


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ([], 1e-6),
        (["model.lora={}"], 1e-5),
        (["loss.type=sft"], 1e-5),
        (["model.head=reward"], 5e-6),
    ],
)
def test_the_rate_follows_the_loss_lora_and_the_size(config, tmp_path, overrides, rate):
    for layers, factor in [(32, 1), (4 * 32, 0.5)]:
        LlamaConfig(num_hidden_layers=layers, intermediate_size=14336).save_pretrained(tmp_path)
        source = locate(str(tmp_path), with_weights=False)
        assert default_rate(config(*overrides), source) == pytest.approx(rate * factor, rel=0.25)


@pytest.mark.parametrize(
    ("rows", "overrides", "held_out"),
    [
        (text_rows(399), [], 0),
        (text_rows(400), [], 40),
        (text_rows(2000), [], 100),
        (text_rows(2000), ["train.max_steps=4"], 0),
        (text_rows(2000), ["data.eval_share=null"], 0),
        ([row | {"prompt": "Review:"} for row in text_rows(500)], [], 0),
    ],
)
def test_a_little_is_held_out_where_the_data_can_spare_it(config, rows, overrides, held_out):
    spec = prepare_run(config(*overrides), rows)
    assert len(spec.eval or []) == held_out
    assert not held_out or spec.steps // spec.eval_interval >= 3
    again = prepare_run(spec.config, rows)  # The run records what it chose.
    assert (
        again.config == spec.config and again.train.numbers.tolist() == spec.train.numbers.tolist()
    )


def test_a_run_resumes_under_the_defaults_that_it_began_with(config):
    before = config("train.learning_rate=1e-6", "data.eval_share=null")
    assert as_before(config(), before) == before
    assert as_before(config("train.learning_rate=2e-6"), before).train.learning_rate == 2e-6
