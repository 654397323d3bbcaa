"""The embedded Ray, watched from outside while the command line runs."""

import ipaddress
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from prefray.cluster.actor import Actor
from prefray.cluster.connect import connected, embedded
from tests.helpers import read_metrics, text_rows, write_jsonl


@pytest.fixture
def running(model, tmp_path):
    """A run that has made an update and would go on for long, and the processes it started."""
    (tmp_path / "run.yaml").write_text(
        f"output: out\nmodel: {{name: {model}}}\ndata: {{train: pairs.jsonl}}\n"
        "train: {batch_size: 1, max_steps: 100000}\ncache_dir: null\n"
    )
    write_jsonl(tmp_path / "pairs.jsonl", text_rows(5000))
    with (tmp_path / "log").open("w") as log:
        driver = psutil.Popen(
            [sys.executable, "-m", "prefray", "train", "run.yaml"],
            cwd=tmp_path,
            stdout=log,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
    processes = []
    try:
        deadline = time.monotonic() + 240
        while not (tmp_path / "out/metrics.jsonl").exists():
            assert driver.poll() is None, (tmp_path / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        processes = driver.children(recursive=True)
        yield driver, processes
    finally:
        for process in (driver, *processes):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def survivors(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return [process.cmdline() for process in processes if is_alive(process)]


def named(processes, word):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if word in " ".join(process.cmdline()[:3]):
                found.append(process)
    return found


def test_it_is_private_and_gone_after_ctrl_c(running, tmp_path):
    driver, processes = running
    addresses = set()
    for process in (driver, *processes):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            addresses |= {end.ip for s in sockets for end in (s.laddr, s.raddr) if end}
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)

    # The head has a home of its own, with the file that stops its calls to metadata addresses.
    private_home = Path(named(processes, "gcs_server")[0].environ()["HOME"])
    assert private_home != Path.home()
    assert (private_home / "ray_bootstrap_config.yaml").exists()
    assert len(named(processes, "ray::ActorHost")) == 1  # The reference has done its pass.

    driver.send_signal(signal.SIGINT)
    assert driver.wait(120) == 130
    assert survivors(processes) == []
    assert "Traceback" not in (tmp_path / "log").read_text()
    last = read_metrics(tmp_path / "out")[-1]["step"]
    assert (tmp_path / f"out/checkpoints/step-{last}/state.json").exists()
    assert not private_home.exists()
    assert not (Path.home() / ".ray").exists()


def test_sigterm_to_every_process_still_saves_the_run(running, tmp_path):
    driver, processes = running
    private_home = Path(named(processes, "gcs_server")[0].environ()["HOME"])
    for process in (*processes, driver):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert driver.wait(120) == 143
    last = read_metrics(tmp_path / "out")[-1]["step"]
    assert (tmp_path / f"out/checkpoints/step-{last}/state.json").exists()
    assert survivors(processes) == []
    assert not private_home.exists()


def test_an_actor_can_still_terminate_what_it_starts():
    def exit_codes():
        program = subprocess.Popen(["sleep", "60"])
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        fork.start()
        time.sleep(1)  # For the fork to drop the actor's handler.
        program.terminate()
        fork.terminate()
        fork.join(30)
        return program.wait(30), fork.exitcode

    with embedded():
        assert Actor("judge", 100, {}).run(exit_codes).result() == (-signal.SIGTERM,) * 2


def test_it_is_gone_after_the_driver_is_killed(running):
    driver, processes = running
    private_home = Path(named(processes, "gcs_server")[0].environ()["HOME"])
    driver.kill()
    assert survivors(processes) == []
    assert not private_home.exists()


def test_the_users_changes_to_the_environment_outlast_the_connection(monkeypatch):
    for name in ("CHANGED", "DELETED", "RAY_AUTH_TOKEN", "ADDED"):
        monkeypatch.setenv(name, "before")
    del os.environ["ADDED"], os.environ["RAY_AUTH_TOKEN"]
    changes = {"ADDED": "new", "CHANGED": "new", "RAY_AUTH_TOKEN": "new"}
    expected = {name: value for name, value in os.environ.items() if name != "DELETED"} | changes
    with connected():
        os.environ.update(changes)
        del os.environ["DELETED"]
    assert dict(os.environ) == expected


def test_two_runs_in_one_process_leave_it_as_it_was(config, tmp_path):
    import ray

    import prefray

    def environment():
        return {name: os.environ.get(name) for name in ("HOME", "RAY_AUTH_TOKEN", "PYTHONUSERBASE")}

    before = environment(), signal.getsignal(signal.SIGTERM)
    for name in ("first", "second"):
        result = prefray.train(config(f"output={tmp_path / name}"), train_data=text_rows(4))
        assert result.summary["steps"] == 1
    assert not ray.is_initialized()
    assert (environment(), signal.getsignal(signal.SIGTERM)) == before
