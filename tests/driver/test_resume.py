"""Stopping, resuming and recovering, on real Ray actors."""

import datetime
import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import prefray
from prefray.driver.supervise import Supervisor
from prefray.rundir.identity import as_before, contents
from prefray.rundir.open_run import open_run
from prefray.rundir.output import Output
from prefray.spec.run import prepare_run
from tests.cluster.helpers import live_actors
from tests.helpers import read_metrics, save_model, text_rows
from tests.rundir.folders import snapshot

pytestmark = pytest.mark.usefixtures("cluster")
ROWS, HELD_OUT = text_rows(10), text_rows(3, seed=1)
RUN = ("train.batch_size=4", "train.epochs=3", "train.learning_rate=1e-3", "checkpoint.every=2")


def stop_after(step):
    def callback(metrics):
        if metrics["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    return callback


def interrupt(settings, step, **options):
    with pytest.raises(SystemExit, match="143"):
        run(settings, callbacks=[stop_after(step)], **options)


def run(settings, rows=ROWS, **options):
    return prefray.train(settings, train_data=rows, eval_data=HELD_OUT, **options)


def trace(output):
    return [line | {"time": 0} for line in read_metrics(Path(output))]


def exported(output):
    files = sorted(Path(output, "model").glob("*.safetensors"))
    weights = {name: weight for file in files for name, weight in load_file(file).items()}
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """A folder with a run that went through, and with the same run stopped after update 3."""
    folder = tmp_path_factory.mktemp("runs")
    base = {"cache_dir": None, "model": {"name": model, "precision": "fp32"}}
    run(prefray.load_config(base, [*RUN, f"output={folder / 'whole'}"]))
    interrupt(prefray.load_config(base, [*RUN, f"output={folder / 'stopped'}"]), 3)
    return folder


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "output")


def checkpoints(output):
    return sorted(path.parent.name for path in Path(output).glob("checkpoints/*/state.json"))


def test_a_stopped_run_goes_on_bit_for_bit_past_a_torn_save(config, runs, stopped):
    assert checkpoints(stopped) == ["step-2", "step-3"]
    (stopped / "checkpoints/step-4/trainer").mkdir(parents=True)
    (stopped / "checkpoints/step-4/trainer/__0_0.distcp").write_text("half")
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4}\n{"step": 5, "lo')
    summary, _ = run(config(*RUN, "reference.workers=2", "checkpoint.keep=1"))
    assert trace(stopped) == trace(runs / "whole")
    assert torch.equal(exported(stopped), exported(runs / "whole"))
    assert (summary["steps"], summary["pairs"]) == (9, 30)
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-8"]
    times = [line["time"] for line in read_metrics(stopped)]
    assert times == sorted(times)


@pytest.mark.slow
def test_it_may_be_stopped_after_every_update(config, runs):
    for step in range(1, 10):
        interrupt(config(*RUN), step)
    run(config(*RUN))
    assert trace(config().output) == trace(runs / "whole")
    assert torch.equal(exported(config().output), exported(runs / "whole"))


@pytest.mark.slow
def test_another_worker_count_is_harmless(config, runs, stopped):
    run(config(*RUN, "trainer.workers=2"))
    for line, expected in zip(trace(stopped), trace(runs / "whole"), strict=True):
        assert line == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert line["eval/pairs"] == 3


@pytest.mark.slow
def test_the_noise_estimate_is_the_same_for_any_workers_and_after_a_stop(config, tmp_path):
    rows = text_rows(1600)
    for row in random.Random(0).sample(rows, 320):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    alone = run(config("train.learning_rate=3e-3", f"output={tmp_path / 'alone'}"), rows).summary
    interrupt(config("train.learning_rate=3e-3"), 20, rows=rows)
    shared = run(config("train.learning_rate=3e-3", "trainer.workers=2"), rows).summary
    assert alone["noise"]["determined"]
    for name in ("epsilon", "low", "high", "pairs", "set_aside"):
        assert shared["noise"][name] == alone["noise"][name]


@pytest.mark.parametrize(
    ("override", "rows", "message"),
    [
        ("loss.beta=0.2", ROWS, "loss.beta was 0.1 and is now 0.2"),
        ("train.epochs=4", ROWS, "train.epochs was 3 and is now 4"),
        ("model.lora.rank=2", ROWS, "model.lora.rank was None and is now 2"),
        ("trainer.backend=deepspeed", ROWS, "trainer.backend was torch"),
        ("seed=0", ROWS[:9], "the training data changed, from 10 pairs, .* to 9 pairs"),
        ("seed=0", ROWS[::-1], "the training data changed"),
        ("seed=0", [ROWS[0] | {"weight": 2}, *ROWS[1:]], "the training data changed"),
    ],
)
def test_a_different_run_is_refused_and_changes_nothing(config, stopped, override, rows, message):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    with pytest.raises(prefray.PrefrayError, match=message):
        run(config(*RUN, override), rows)
    assert {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()} == before


def test_other_weights_or_another_loss_are_refused(config, stopped, tmp_path):
    with pytest.raises(prefray.PrefrayError, match="the model's weights changed"):
        run(config(*RUN, f"model.name={save_model(tmp_path / 'other', seed=1)}"))
    with pytest.raises(prefray.PrefrayError, match="the custom loss changed"):
        run(config(*RUN), loss=lambda c: -c.h)


def test_a_loss_may_be_mended_but_an_edited_one_never_gets_the_old_result(config, capfd):
    with pytest.raises(ZeroDivisionError):
        run(config(*RUN), loss=lambda c: -c.h if c.h.abs().max() < 1e-3 else 1 / 0)
    weights = [1]
    summary, _ = run(config(*RUN), loss=lambda c: -weights[0] * c.h)
    assert summary["steps"] == 9 and "Resuming after update 2" in capfd.readouterr().err
    weights[0] = 2
    with pytest.raises(prefray.PrefrayError, match="cannot tell whether its loss or judge"):
        run(config(*RUN), loss=lambda c: -weights[0] * c.h)


@pytest.mark.parametrize("file", ["checkpoints/step-3/state.json", "run.json"])
def test_a_newer_format_is_named(config, stopped, file):
    (stopped / file).write_text('{"format": 3}')
    with pytest.raises(prefray.PrefrayError, match=r"has format 3.* upgrade prefray"):
        run(config(*RUN))
    assert len(read_metrics(stopped)) == 3


def restored(config, output):
    """The step that a run would resume after. This needs no actor."""
    settings, opened = config(*RUN, f"output={output}"), Output(str(output))
    with opened.opened():
        return Supervisor(prepare_run(settings, ROWS, HELD_OUT), opened).state.step


def test_damage_to_any_file_of_a_checkpoint_is_found(config, runs, tmp_path):
    names, rng = list(snapshot(runs / "stopped/checkpoints/step-3")), random.Random(0)
    assert len(names) >= 5
    for number, (name, harm) in enumerate(
        itertools.product(names, ["zero", "flip", "cut", "drop"])
    ):
        output = shutil.copytree(runs / "stopped", tmp_path / str(number))
        file = output / "checkpoints/step-3" / name
        content = bytearray(file.read_bytes())
        at = rng.choice([i for i, byte in enumerate(content) if chr(byte).isalnum()])
        if name == "state.json":
            at = max(at, 20)  # Past the format's number, of which a higher one is refused.
        harmed = {
            "zero": content[:at] + bytes(len(content[at : at + 4096])) + content[at + 4096 :],
            "flip": content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :],
            "cut": content[:at],
        }
        file.write_bytes(harmed[harm]) if harm in harmed else file.unlink()
        assert restored(config, output) == 2, (name, harm)
        assert len(read_metrics(output)) == 2


def test_a_run_goes_back_past_a_damaged_checkpoint_and_ends_the_same(config, runs, stopped, capfd):
    shard = stopped / "checkpoints/step-3/trainer/__0_0.distcp"
    with shard.open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    damaged = shard.read_bytes()
    (stopped / "checkpoints/step-2/trainer/notes.txt").write_text("mine")
    (stopped / "pairs.jsonl").write_text("my own data\n")
    (stopped / "config.yaml").write_text("# edited")
    run(config(*RUN))
    assert re.search("step-3 is damaged.*goes back to update 2", capfd.readouterr().err)
    assert trace(stopped) == trace(runs / "whole")
    assert torch.equal(exported(stopped), exported(runs / "whole"))
    assert (stopped / "backup/1" / shard.relative_to(stopped)).read_bytes() == damaged
    assert snapshot(stopped / "checkpoints/step-2") == {"trainer/notes.txt": b"mine"}
    assert (stopped / "pairs.jsonl").read_text() == "my own data\n"
    assert (stopped / "config.yaml").read_text() == "# edited"


def test_with_no_sound_checkpoint_nothing_is_changed(config, stopped):
    (stopped / "checkpoints/step-3/state.json").write_text("{")
    (stopped / "checkpoints/step-2/arrays.safetensors").write_text("")
    before = snapshot(stopped)
    with pytest.raises(prefray.PrefrayError, match=r"step-3 is damaged.*step-2 is damaged"):
        run(config(*RUN))
    assert snapshot(stopped) == before


@pytest.mark.parametrize("has_list", [True, False], ids=["format 2", "format 1"])
def test_a_finished_run_without_its_whole_model_is_no_success(config, runs, tmp_path, has_list):
    names = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    for number, (name, cut) in enumerate([("", False), *itertools.product(names, [True, False])]):
        output = shutil.copytree(runs / "whole", tmp_path / str(number))
        if not has_list:
            shutil.rmtree(output / ".written")
        path = output / "model" / name
        if cut:
            path.write_bytes(path.read_bytes()[:-9])
        else:
            path.unlink() if name else shutil.rmtree(path)
        with pytest.raises(prefray.PrefrayError, match=f"is finished, but model/{name}"):
            run(config(*RUN, f"output={output}"))


def test_a_run_keeps_its_date(config, stopped):
    record = json.loads((stopped / "run.json").read_text())
    assert datetime.date.fromisoformat(record["config"]["data"]["date"])
    record["config"]["data"]["date"] = "2020-02-03"
    (stopped / "run.json").write_text(json.dumps(record))
    prepare = partial(prepare_run, train_data=ROWS, eval_data=HELD_OUT)
    with open_run(config(*RUN), prepare, contents) as run:
        assert run.spec.config.data.date == datetime.date(2020, 2, 3)

    del record["config"]["data"]["date"]  # As in format 1.
    (stopped / "run.json").write_text(json.dumps(record))
    os.utime(stopped / "run.json", (datetime.datetime(2021, 4, 5, 12).timestamp(),) * 2)
    with open_run(config(*RUN), prepare, contents) as run:
        assert run.spec.config.data.date == datetime.date(2021, 4, 5)


def test_a_longer_run_spares_the_users_files_and_a_lost_model_is_exported_again(config, tmp_path):
    constant = (*RUN, "train.schedule=constant", "train.warmup=0", "loss.type=simpo")
    _, model = run(config(*constant, "train.max_steps=1"))
    output = model.parent
    (model / "notes.txt").write_text("mine")
    (model / "README.md").write_text("my card")
    (output / "suspects.jsonl").write_text("my verdicts")

    without = shutil.copytree(output, tmp_path / "without")
    shutil.rmtree(without / "checkpoints")
    before = snapshot(without)
    with pytest.raises(prefray.PrefrayError, match="no checkpoint, so it cannot be made longer"):
        run(config(*constant, f"output={without}"))
    assert snapshot(without) == before

    longer = config(*constant, "train.max_steps=2")
    assert run(longer).summary["steps"] == 2
    assert (model / "notes.txt").read_text() == "mine"
    assert snapshot(output / "backup/1") == {
        "model/README.md": b"my card",
        "suspects.jsonl": b"my verdicts",
    }
    weights = exported(output)
    (model / "model.safetensors").unlink()
    run(longer, callbacks=[pytest.fail])
    assert torch.equal(exported(output), weights)
    assert [path.name for path in (output / "backup").iterdir()] == ["1"]


def test_a_resumed_run_keeps_its_commit_of_a_hub_model(config):
    before = config("model.name=some/model", "model.revision=abc")
    assert as_before(config("model.name=some/model"), before).model.revision == "abc"
    assert as_before(config("model.name=other/model"), before).model.revision is None


def test_a_finished_run_is_not_run_again(config, runs, model, tmp_path, capfd):
    moved = shutil.copytree(model, tmp_path / "moved")
    settings = config(*RUN, f"output={runs / 'whole'}", f"model.name={moved}")
    summary, _ = run(settings, callbacks=[pytest.fail])
    assert summary == json.loads((runs / "whole/summary.json").read_text())
    assert "is already finished" in capfd.readouterr().err


@pytest.mark.slow
def test_a_run_at_a_constant_rate_may_be_made_longer(config, tmp_path):
    constant = (*RUN, "train.schedule=constant", "train.warmup=0", "cache_dir=null")
    run(config(*constant, "train.max_steps=2"))
    run(config(*constant))
    run(config(*constant, f"output={tmp_path / 'at once'}"))
    assert torch.equal(exported(tmp_path / "output"), exported(tmp_path / "at once"))


@pytest.mark.slow
def test_restarts_are_bounded(config):
    def kill_the_trainer(_):
        os.kill(live_actors()["trainer-0"]["Pid"], signal.SIGKILL)

    settings = config(*RUN, "loss.type=simpo", "cluster.restarts=1")
    with pytest.raises(prefray.PrefrayError, match=r"process died.* restarted 1 time"):
        run(settings, callbacks=[kill_the_trainer])


@pytest.mark.slow
def test_a_trainer_that_dies_unnoticed_beside_the_reference_is_rebuilt_too(config, runs, capfd):
    steps = []

    def kill_both_once(metrics):
        steps.append(metrics["step"])
        for actor in live_actors().values() if steps == [1] else []:
            os.kill(actor["Pid"], signal.SIGKILL)

    rows = text_rows(24)  # Enough that the driver's next call is to the reference.
    beside = config(*RUN, "train.epochs=1", "reference.workers=1", "loss.type=dpo")
    run(beside, rows, callbacks=[kill_both_once])
    shown = capfd.readouterr().err
    assert "Restart 1 of 5: the reference's process died" in shown
    assert "Restart 2" not in shown
    assert steps == [1, 1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_bug_on_one_rank_is_reported_once(config, capfd):
    def loss(c):
        return -c.h * (1 / (1 - torch.distributed.get_rank()))

    with pytest.raises(ZeroDivisionError) as caught:
        run(config(*RUN, "loss.type=simpo", "trainer.workers=2"), loss=loss)
    assert "in loss" in caught.value.__notes__[0]
    shown = capfd.readouterr().err
    assert "Restart" not in shown
    assert "ZeroDivisionError" not in shown


@pytest.mark.slow
def test_when_one_rank_runs_out_of_memory_all_restart_with_smaller_packs(config, runs, capfd):
    def dpo_in_little_memory(c):
        if c.h.requires_grad and len(c.h) > 1 and torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError
        return -torch.nn.functional.logsigmoid(c.margin)

    summary, _ = run(config(*RUN, "trainer.workers=2"), loss=dpo_in_little_memory)
    assert "Restart 1 of 5: a trainer ran out of memory" in capfd.readouterr().err
    assert summary["setup"]["tokens_per_pack"] < 50
    losses = [[line["loss"] for line in trace(f)] for f in (config().output, runs / "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(config, runs, small_disk):
    settings = config(*RUN, f"output={small_disk / 'run'}")
    with pytest.raises(prefray.PrefrayError, match=r"disk is full.*update 2 is intact"):
        run(settings)
    assert [path.name for path in (small_disk / "run/checkpoints").iterdir()] == ["step-2"]
    subprocess.run(["mount", "-o", "remount,size=64m", small_disk], check=True)
    run(settings)
    assert torch.equal(exported(settings.output), exported(runs / "whole"))
