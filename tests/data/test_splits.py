import pytest

from prefray import PrefrayError
from prefray.config import DataConfig
from prefray.data.prepare import Preparer
from tests.helpers import make_tokenizer, text_rows, write_jsonl


def files_read(folder, names, train, held_out=None):
    """The names of the files that training reads, and of those that evaluation reads."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        write_jsonl(folder / name, text_rows(1))
    config = DataConfig(train=folder / train, eval=held_out and folder / held_out)
    preparer = Preparer(config, make_tokenizer(), 64, None)
    return [
        [file["name"].removeprefix(f"{folder}/") for file in preparer.read(sources, purpose).files]
        for purpose, sources in [("train", config.train), ("eval", config.eval)]
        if sources
    ]


@pytest.mark.parametrize("source", ["", "**/*.jsonl"])
@pytest.mark.parametrize(
    "name",
    ["test", "pairs_val", "dev/0", "Held-out", "holdout", "pairsTest", "testset", "train_v2/test"],
)
def test_a_held_out_file_is_evaluated_on_and_never_trained_on(name, source, tmp_path):
    trained, held = ["latest.jsonl", "pairs.jsonl"], [f"{name}.jsonl"]
    assert files_read(tmp_path, trained + held, source, tmp_path / source) == [trained, held]


def test_a_file_of_data_eval_is_held_out_whatever_its_name(tmp_path):
    found = files_read(tmp_path, ["a.jsonl", "b.jsonl"], "", "b.jsonl")
    assert found == [["a.jsonl"], ["b.jsonl"]]


def test_held_out_files_train_only_when_they_are_named(tmp_path):
    for source in ("test.jsonl", "test*.jsonl"):
        assert files_read(tmp_path, ["test.jsonl"], source) == [["test.jsonl"]]
    with pytest.raises(PrefrayError, match=r"held out by their names, such as test\.jsonl"):
        files_read(tmp_path, ["test.jsonl"], "")
