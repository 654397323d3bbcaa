"""Nodes with addresses of their own, in network namespaces that have no route out."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers import read_metrics, text_rows, write_jsonl

pytestmark = pytest.mark.slow
ADDRESSES = [f"10.77.0.{number}" for number in (1, 2, 3)]
RAY = Path(sys.executable).with_name("ray")


def ip(*arguments):
    subprocess.run(["ip", *" ".join(arguments).split()], check=True, capture_output=True)


def end_processes(namespace):
    """Everything in a namespace that this test made was started by this test."""
    for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()


@pytest.fixture
def hosts():
    """A command prefix for each of three hosts on one bridge."""
    switch, *names = (f"prefray{os.getpid()}-{suffix}" for suffix in "sabc")
    with ExitStack() as stack:
        try:
            for name in (switch, *names):
                ip("netns add", name)
                stack.callback(ip, "netns delete", name)
                stack.callback(end_processes, name)
            ip("-n", switch, "link add bridge0 up type bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        for number, (name, address) in enumerate(zip(names, ADDRESSES, strict=True)):
            ip("-n", switch, f"link add port{number} type veth peer name link0 netns", name)
            ip("-n", switch, f"link set port{number} master bridge0 up")
            ip("-n", name, f"address add {address}/24 dev link0")
            ip("-n", name, "link set link0 up")
            ip("-n", name, "link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_nothing_depends_on_localhost(hosts, model, tmp_path):
    # prefray has to find each host's link by itself.
    local_only = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    environment = {name: value for name, value in os.environ.items() if name not in local_only}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    head, scratch = f"{ADDRESSES[0]}:6379", tempfile.mkdtemp(prefix="ray")
    hidden = tmp_path / "only on the others"
    shutil.copytree(model, hidden / "model")

    def run(host, *command, **options):
        return subprocess.run([*host, *map(str, command)], env=environment, timeout=400, **options)

    try:
        for host, address, pool in zip(hosts, ADDRESSES, ("left", "right", "right"), strict=True):
            role = ["--head", "--include-dashboard=false", f"--temp-dir={scratch}"]
            if address != ADDRESSES[0]:
                role = [f"--address={head}"]
            if address == ADDRESSES[2]:  # `ip netns exec` gives each command its own mounts.
                host = [*host, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
            options = [f"--node-ip-address={address}", "--num-cpus=1", f"--labels=pool={pool}"]
            memory = f"--object-store-memory={80 << 20}"
            with (tmp_path / "start.log").open("a") as log:
                started = run(host, RAY, "start", *role, *options, memory, stdout=log, stderr=log)
            assert started.returncode == 0, (tmp_path / "start.log").read_text()
        time.sleep(1)

        (tmp_path / "run.yaml").write_text(
            f"output: {tmp_path / 'out'}\ncache_dir: null\nmodel: {{name: {model}}}\n"
            f"data: {{train: {write_jsonl(tmp_path / 'pairs.jsonl', text_rows(16))}}}\n"
            "train: {batch_size: 4}\ncheckpoint: {every: 2}\n"
            "trainer: {workers: 2, cpus: 1, labels: {pool: right}}\n"
            "reference: {labels: {pool: left}}\n"
        )
        environment["RAY_ADDRESS"] = head

        def train(*overrides):
            command = (sys.executable, "-m", "prefray", "train", tmp_path / "run.yaml", *overrides)
            return run(hosts[0], *command, capture_output=True, text=True)

        done = train()
        assert done.returncode == 0, done.stderr
        assert all(f"at {address}" in done.stderr for address in ADDRESSES)
        assert [line["step"] for line in read_metrics(tmp_path / "out")] == [1, 2, 3, 4]

        unseen = f"the trainer's node {ADDRESSES[2]} cannot see the"
        assert f"{unseen} output" in train(f"output={hidden / 'out'}").stderr
        other = (f"output={tmp_path / 'other'}", f"model.name={hidden / 'model'}")
        assert f"{unseen} model" in train(*other).stderr
    finally:
        for host in hosts:
            end_processes(host[-1])
        shutil.rmtree(scratch, ignore_errors=True)
