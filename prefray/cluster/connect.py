"""Use the cluster at hand, or start a private one that ends with the run."""

import logging
import os
import secrets
import signal
import site
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services

from prefray.cluster import sigterm
from prefray.cluster.janitor import swept_folder
from prefray.errors import explained

# One for the life of the process, because Ray reads it once.
TOKEN = secrets.token_hex(32)
OBJECT_STORE_BYTES = 256 << 20  # Only batches of token ids pass through it.
held, users = ExitStack(), 0
"""Roles may be closed in any order, so the last user ends the connection."""


def has_cluster() -> bool:
    return ray.is_initialized() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextmanager
def connected() -> Iterator[None]:
    """Have Ray up for the block. Runs and roles inside it share that one start."""
    global users
    if not users:
        held.enter_context(connection())
    users += 1
    try:
        yield
    finally:
        users -= 1
        if not users:
            held.close()


@contextmanager
def connection() -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray sets its own for good.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if has_cluster():
            with explained("cannot reach the cluster at RAY_ADDRESS", ConnectionError, ValueError):
                ray.init(logging_level=logging.ERROR)
            stack.callback(ray.shutdown)
        else:
            stack.enter_context(embedded())
        yield


@contextmanager
def embedded() -> Iterator[None]:
    """A Ray that listens on loopback only and calls no outside address."""
    settings = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # Keeps every port on loopback.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", TOKEN),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's 15, actors starve beside any busy process.
    }
    with (
        swept_folder() as folder,
        patch.dict(os.environ, settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # Read when Ray was imported.
    ):
        # Ray's head asks cloud metadata addresses where it runs, unless its home has this file.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        real_home = {"env_vars": {"HOME": str(Path.home())}}
        private_home = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
        threads = os.environ.get("OMP_NUM_THREADS", "")
        try:
            with (
                patch.dict(os.environ, private_home),
                sigterm.blocked(),
                explained("cannot start Ray", OSError),
            ):
                ray.init(
                    address="local",
                    num_cpus=int(threads) if threads.isdigit() and int(threads) else None,
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    runtime_env=real_home,
                    logging_level=logging.ERROR,
                    _temp_dir=str(folder),
                )
            yield
        finally:
            with patch.object(services.ConsolePopen, "terminate", kill_with_children):
                ray.shutdown(wait_for_processes=True)


def kill_with_children(process: Popen[bytes]) -> None:
    """Ray would ask each of its processes to end, with the signal that they do not get."""
    root = psutil.Process(process.pid)
    for member in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            member.kill()
