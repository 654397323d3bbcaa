"""An output at an s3:// URL, against a local S3 server."""

import itertools
import json
import os
from unittest.mock import patch

import boto3
import pytest
from aiobotocore.client import AioBaseClient
from moto.server import ThreadedMotoServer
from transformers import AutoModelForCausalLM, AutoTokenizer

import prefray
from prefray.rundir import lock
from prefray.rundir.output import Output
from prefray.storage import fetched, folder_at, move, staged
from tests.helpers import text_rows
from tests.rundir.folders import snapshot

NAMES = itertools.count()


@pytest.fixture(scope="module")
def store():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }
    with patch.dict(os.environ, settings):
        boto3.client("s3").create_bucket(Bucket="runs")
        yield
    server.stop()


@pytest.fixture
def url(store, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.5)
    return f"s3://runs/team/{next(NAMES)}"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "deepspeed"])
def test_a_run_saves_resumes_with_other_workers_and_exports(url, config, backend):
    def settings(workers):
        return config(
            *(f"output={url}", f"trainer.backend={backend}", f"trainer.workers={workers}"),
            *("train.batch_size=2", "checkpoint.every=1", "loss.type=simpo"),
        )

    def fail_at_three(metrics):
        assert metrics["step"] != 3

    with prefray.connected():
        with pytest.raises(AssertionError):
            prefray.train(settings(2), train_data=text_rows(10), callbacks=[fail_at_three])
        steps = []
        callbacks = [lambda metrics: steps.append(metrics["step"])]
        summary, model = prefray.train(settings(1), train_data=text_rows(10), callbacks=callbacks)

    folder = folder_at(url)
    assert steps == [4, 5]
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert json.loads((folder / "summary.json").read_text()) == summary
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-4", "step-5"]
    assert not [path for path in folder.iterdir() if path.name.endswith((".lock", ".partial"))]
    with fetched(model, "*") as local:
        assert AutoModelForCausalLM.from_pretrained(local).config.model_type == "llama"
        assert AutoTokenizer.from_pretrained(local).eos_token == "</s>"


def test_a_folder_goes_up_is_renamed_and_comes_down(url):
    folder = folder_at(url) / "model.partial"
    with staged(folder) as local:
        (local / "inner").mkdir()
        for name in ("config.json", "inner/weights"):
            (local / name).write_text(name)
    move(folder, folder.with_name("model"))
    assert [path.name for path in folder.parent.iterdir()] == ["model"]
    with fetched(folder.with_name("model"), "**/*") as local:
        assert (local / "inner/weights").read_text() == "inner/weights"


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not(url):
    folder = folder_at(url)
    (folder / lock.NAME).write_bytes(b"left by a run that was killed")
    with (
        lock.locked(folder),
        pytest.raises(prefray.PrefrayError, match="another run is using"),
        lock.locked(folder),
    ):
        pass
    assert not (folder / lock.NAME).exists()


def test_the_lease_is_taken_with_a_conditional_write(url, monkeypatch):
    conditions, call = [], AioBaseClient._make_api_call

    async def spy(client, operation, request):
        if operation == "PutObject":
            conditions.append(request.get("IfNoneMatch"))
        return await call(client, operation, request)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", spy)
    with lock.locked(folder_at(url)):
        assert conditions[0] == "*"


def test_results_and_journals_in_a_store_lose_nothing(url):
    output = Output(url)
    with output.opened():
        output.append("metrics.jsonl", [{"step": 1}, {"step": 2}])
        output.write("summary.json", {"steps": 1})
        output.write("summary.json", {"steps": 2})
        (output.folder / "summary.json").write_text("edited")
        output.write("summary.json", {"steps": 3})
        output.rewind("metrics.jsonl", len('{"step": 1}\n'))
        output.sync()
        with fetched(output.folder, "**/*") as local:
            found = snapshot(local)
    assert json.loads(found["summary.json"]) == {"steps": 3}
    assert found["metrics.jsonl"] == b'{"step": 1}\n'
    assert {name: content for name, content in found.items() if "backup" in name} == {
        "backup/1/summary.json": b"edited",
        "backup/1/metrics.jsonl": b'{"step": 2}\n',
    }


def test_a_run_that_has_been_taken_over_writes_no_more(url):
    output = Output(url)
    with output.opened():
        while not output.ousted.wait(0.1):
            (output.folder / lock.NAME).write_bytes(b"another run's")
        with pytest.raises(prefray.PrefrayError, match="taken over"):
            output.write("summary.json", {})
    assert [path.name for path in output.folder.iterdir()] == [lock.NAME]


def test_a_store_that_cannot_be_used_is_named(url, config):
    (folder_at(url) / "notes.txt").write_text("mine")
    for output, message in [
        (url, "is not empty"),
        ("s3://absent/run", "cannot write to the output s3://absent/run"),
        ("nonsense://x/y", "cannot use nonsense://x/y"),
    ]:
        with pytest.raises(prefray.PrefrayError, match=message):
            prefray.train(config(f"output={output}"), train_data=text_rows(2))
