"""What an actor gets from the driver, on a Ray that was started before the driver's settings."""

import os
from pathlib import Path

import huggingface_hub
import pytest
import ray

import prefray
from prefray.cluster.actor import Actor
from tests.helpers import text_rows

pytestmark = pytest.mark.usefixtures("cluster")
TOKEN = "hf_" + "notforlogs" * 3


@pytest.mark.parametrize("source", ["variable", "login"])
def test_the_hubs_token_reaches_an_actor_and_no_file(monkeypatch, tmp_path, source):
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    else:
        (tmp_path / "token").write_text(TOKEN)
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    actor = Actor("trainer", 100, {})
    assert actor.run(huggingface_hub.get_token).result() == TOKEN
    shown = actor.run(lambda: ray.get_runtime_context().get_runtime_env_string()).result()
    actor.release()
    assert "GLIBC_TUNABLES" in shown and TOKEN not in shown
    session = Path(ray._private.worker._global_node.get_session_dir_path())
    files = [path for home in (session, Path.home()) for path in home.rglob("*") if path.is_file()]
    assert files and [path for path in files if TOKEN.encode() in path.read_bytes()] == []


def test_a_token_that_is_not_to_be_sent_stays_with_the_driver(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    actor = Actor("trainer", 100, {})
    assert actor.run(os.getenv, "HF_TOKEN").result() is None
    actor.release()


@pytest.mark.slow
def test_a_judge_that_hangs_in_its_constructor_ends_the_run(config, tmp_path):
    (tmp_path / "hung.py").write_text(
        "import threading\n"
        "class Hung:\n"
        "    def __init__(self): threading.Event().wait()\n"
        "    def __call__(self, prompts, replies): return [0] * len(replies)\n"
    )
    limits = ("cluster.timeout=20", "cluster.restarts=0", "loss.type=simpo")
    settings = config(f"online.judge.path={tmp_path}/hung.py:Hung", *limits)
    with pytest.raises(prefray.PrefrayError, match="the judge gave no answer in 20 s"):
        prefray.train(settings, train_data=text_rows(4))
