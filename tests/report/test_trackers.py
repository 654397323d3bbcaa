import json
import struct
import sys

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import prefray
from prefray.report.trackers import tracking
from tests.helpers import read_metrics, text_rows


def wandb_records(log):
    """Its offline log is LevelDB's: blocks of 32 KiB, with a header of 7 bytes on each piece."""
    at, record = 7, b""
    while at + 7 <= len(log):
        size, kind = struct.unpack_from("<HB", log, at + 4)
        record += log[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def wandb_history(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    for data in wandb_records(file.read_bytes()):
        if items := Record.FromString(data).history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_both_trackers_get_the_metrics_and_the_card_has_no_paths(config, model, tmp_path):
    settings = config("trackers=[tensorboard, wandb]", "train.batch_size=2", "loss.type=simpo")
    _, folder = prefray.train(settings, train_data=text_rows(6))
    losses = [(line["step"], line["loss"]) for line in read_metrics(folder.parent)]
    events = EventAccumulator(str(folder.parent / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, pytest.approx(event.value)) for event in events] == losses
    assert [(line["step"], line["loss"]) for line in wandb_history(folder.parent)] == losses

    card = (folder / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "Unexplained label noise: not determined" in card
    assert "type: simpo" in card
    assert not any(str(path) in card for path in (model, tmp_path))


def test_wandb_gets_no_secret_from_the_config_or_the_command_line(config, tmp_path, monkeypatch):
    given = ["data.train=https://me:pw-31337@host/a.jsonl", "online.judge.options.api_key=k-31337"]
    monkeypatch.setattr(sys, "argv", ["prefray", "train", *given])
    with tracking(config("trackers=[wandb]", *given), "id", tmp_path, tmp_path, 0) as (log,):
        log({"step": 1, "loss": 0.5})
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"host/a.jsonl" in written
    assert b"-31337" not in written


def test_tensorboard_forgets_what_came_after_the_checkpoint(config, tmp_path):
    for done, steps in [(0, [1, 2, 3]), (1, [2, 3, 4])]:
        with tracking(config("trackers=[tensorboard]"), "id", tmp_path, tmp_path, done) as (log,):
            for step in steps:
                log({"step": step, "loss": done, "rewards/accuracies": None})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 0), (2, 1), (3, 1), (4, 1)]


@pytest.mark.parametrize(
    ("extra", "override"),
    [
        ("wandb", "trackers=[wandb]"),
        ("tensorboard", "trackers=[tensorboard]"),
        ("deepspeed", "trainer.backend=deepspeed"),
    ],
)
def test_a_missing_extra_gives_its_command(config, monkeypatch, tmp_path, extra, override):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(prefray.PrefrayError, match=rf'pip install ".\[{extra}\]"'):
        prefray.train(config(override), train_data=text_rows(2))
    assert not (tmp_path / "output").exists()
