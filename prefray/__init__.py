"""Train language models on preferences, with each role on its own Ray actors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefray.config import Config, load_config
from prefray.errors import PrefrayError
from prefray.losses import Comparison

if TYPE_CHECKING:
    from prefray.driver.assess import evaluate
    from prefray.driver.check import check
    from prefray.driver.run import Result, train

__all__ = [
    "Comparison",
    "Config",
    "PrefrayError",
    "Result",
    "check",
    "evaluate",
    "load_config",
    "train",
]

# These bring in torch and Ray, which `--help` and a config error should not wait for.
_LAZY = {"check": "check", "evaluate": "assess", "Result": "run", "train": "run"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'prefray' has no attribute {name!r}")
    return getattr(import_module(f"prefray.driver.{_LAZY[name]}"), name)
