import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before Ray or the hub's client is imported: keep both on this machine, and out of the real home.
HOME = tempfile.mkdtemp(prefix="home")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
Path(HOME, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {
    "HOME": HOME,
    "HF_HOME": f"{HOME}/huggingface",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin would starve the tests that run beside them.
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--on-cpu", action="store_true", help="run the GPU tests on the CPU")


def pytest_configure(config):
    """Only a run that asks for the GPU tests sees a GPU."""
    if config.option.on_cpu or not re.search(r"(?<!not )\bgpu", config.option.markexpr):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny random Llama, with a tokenizer."""
    from tests.helpers import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def config(model, tmp_path):
    """Makes a config from overrides, written as on the command line."""
    from prefray import load_config

    base = {
        "output": tmp_path / "output",
        "cache_dir": tmp_path / "cache",
        "model": {"name": model, "precision": "fp32"},
    }
    return lambda *overrides: load_config(base, overrides)


@pytest.fixture(scope="module")
def cluster():
    """One Ray for a file's tests, which prefray must use and leave running."""
    from prefray.cluster.connect import embedded

    with embedded():
        yield
