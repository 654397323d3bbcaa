"""Use the cluster at hand, or start a private one that ends with the run."""

import logging
import os
import secrets
import signal
import site
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from prefray.cluster import sigterm
from prefray.cluster.cleanup import cleaned_up_folder
from prefray.cluster.ray_internals import SET_BY_INIT, loopback_only, shut_down_by_killing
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
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps every port on loopback.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", TOKEN),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's 15, actors starve beside any busy process.
    }
    with cleaned_up_folder() as folder, environment(settings | SET_BY_INIT), loopback_only():
        # Ray's head asks cloud metadata addresses where it runs, unless its home has this file.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        real_home = {"env_vars": {"HOME": str(Path.home())}}
        private_home = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
        threads = os.environ.get("OMP_NUM_THREADS", "")
        try:
            with (
                environment(private_home),
                sigterm.blocked(),
                explained("cannot start Ray", OSError),
            ):
                ray.init(
                    address="local",
                    num_cpus=int(threads) if threads.isdigit() and int(threads) else None,
                    num_gpus=0 if sys.platform == "darwin" else None,  # Ray counts Apple's too.
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    runtime_env=real_home,
                    logging_level=logging.ERROR,
                    _temp_dir=str(folder),
                )
            yield
        finally:
            shut_down_by_killing()


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set the variables for the block. What the block itself changes stays changed."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) == variables[name]:
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})
