import json

import pytest
from transformers import AutoTokenizer

from prefray import PrefrayError
from prefray.config import load_config
from prefray.spec.run import prepare_run
from tests.helpers import CHATML, make_tokenizer, save_model, user

OTHER = "Hello." + CHATML
ROW = {"prompt": [user("Q")], "chosen": "red", "rejected": "dog"}


def job_with(folder, template):
    model = {"name": save_model(folder / "model"), "chat_template": folder / template}
    config = load_config({"output": folder / "out", "cache_dir": None, "model": model})
    return prepare_run(config, [ROW])


@pytest.mark.parametrize("place", ["own.jinja", "own.json", "other"])
def test_another_template_is_trained_with_and_saved_with_the_tokenizer(place, tmp_path):
    (tmp_path / "own.jinja").write_text(OTHER, encoding="utf-8-sig")
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": OTHER}))
    make_tokenizer(OTHER).save_pretrained(tmp_path / "other")
    spec = job_with(tmp_path, place)
    assert spec.models.tokenizer.decode(spec.train[0].prompt).startswith("Hello.<turn>")
    spec.models.tokenizer.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == OTHER


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "No such file"), ("notes", "holds no chat template"), ("\n{{ messages ", "line 2")],
)
def test_a_template_that_cannot_be_used_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "own.jinja").write_text(text)
    with pytest.raises(PrefrayError, match=f"own.jinja as model.chat_template: .*{message}"):
        job_with(tmp_path, "own.jinja")
