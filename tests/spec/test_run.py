"""What is refused before Ray starts."""

import shutil

import pytest
import ray

import prefray
from prefray.rundir.output import Output
from prefray.spec.run import prepare_run
from tests.helpers import make_tokenizer, save_model, text_rows, write_jsonl

ROWS = text_rows(10)


@pytest.fixture
def refused(config, monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))

    def message(*overrides, rows=ROWS):
        with pytest.raises(prefray.PrefrayError) as caught:
            prefray.train(config(*overrides), train_data=rows)
        assert not (tmp_path / "output/config.yaml").exists()
        return str(caught.value)

    return message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.name=/no/such/model", "the model folder /no/such/model does not exist"),
        ("model.name=nobody/nothing", "nobody/nothing is not a folder, and the hub did not give"),
        ("reference.name=./gone", "the model folder ./gone does not exist"),
        ("data.eval=held/out.jsonl", "no data file matches held/out.jsonl"),
        ("output=/tmp/ray/runtime_resources/working_dir_files/_ray_pkg_1/out", "would be lost"),
        ("eval.every=5", "eval.every has no effect"),
        ("data.max_length=2", "no usable pair in train_data. Skipped: prompt too long: 10"),
    ],
)
def test_bad_input_is_named(refused, override, expected):
    assert expected in refused(override)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("config.json", "no config.json"),
        ("*.safetensors", "no weights"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_an_incomplete_model_folder_is_named(refused, model, tmp_path, pattern, expected):
    shutil.copytree(model, tmp_path / "part", ignore=shutil.ignore_patterns(pattern))
    assert expected in refused(f"model.name={tmp_path / 'part'}")


def test_a_reference_needs_the_same_vocabulary(refused, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(save_model(tmp_path / "other"))
    assert "another vocabulary" in refused(f"reference.name={tmp_path / 'other'}")


def test_ids_beyond_the_embedding_are_refused(refused, tmp_path):
    folder = save_model(tmp_path / "small", vocab_size=100)
    assert "the model has only 100" in refused(f"model.name={folder}")


def test_no_rows_and_prompts_alone_are_refused(refused):
    assert "it has no rows" in refused(rows=[])
    assert "prompts alone" in refused(rows=[{"prompt": "Hello"}])
    assert "data.train is required" in refused(rows=None)


def test_losing_over_a_fifth_of_the_rows_names_the_setting(refused, config):
    rows = ROWS[:7] + [row | {"prompt": "red " * 2000} for row in ROWS[7:]]
    assert refused(rows=rows) == (
        "3 of the 10 rows in train_data would be lost. Skipped: prompt too long: 3 (rows 7, 8, 9)."
        " To go on, raise data.max_length or raise data.max_skipped from 0.2 to accept the loss"
    )
    assert len(prepare_run(config("data.max_skipped=0.3"), rows).train) == 7


def test_another_runs_output_is_never_touched(refused, tmp_path):
    (tmp_path / "output").mkdir()
    kept = write_jsonl(tmp_path / "output/metrics.jsonl", [{"step": 1}])
    assert "is not empty" in refused()
    assert kept.read_text() == '{"step": 1}\n'
    assert "cannot write to the output" in refused(f"output={kept}")


def test_of_two_live_runs_one_is_refused(refused, config):
    with Output(config().output).opened():
        assert "another run is using the output" in refused()


def test_rows_are_cut_to_the_positions_that_the_model_has(config, tmp_path):
    folder = save_model(tmp_path / "short", "gpt2", max_position_embeddings=40)
    spec = prepare_run(config(f"model.name={folder}"), [ROWS[0] | {"chosen": " red" * 99}])
    assert (spec.longest_sequence, spec.report["max_length"], spec.report["kept"]) == (
        40,
        40,
        {"reply cut": 1},
    )


def test_an_evaluation_share_takes_whole_prompts(config):
    rows = [row | {"prompt": f"{number % 20}:"} for number, row in enumerate(text_rows(100))]
    spec = prepare_run(config("data.eval_share=0.2"), rows)
    train, held_out = ({pair.row % 20 for pair in pairs} for pairs in (spec.train, spec.eval))
    assert (len(spec.train), len(spec.eval), train & held_out) == (80, 20, set())
    assert spec.report["eval_overlap"] == 0


def test_evaluation_prompts_that_are_trained_on_are_counted(config):
    assert prepare_run(config(), ROWS, ROWS[:3] + text_rows(2, seed=1)).report["eval_overlap"] == 3
