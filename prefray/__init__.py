"""Train language models on preferences, with each role on its own Ray actors."""

import gc
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefray.config import Config, load_config
from prefray.errors import PrefrayError
from prefray.losses import Comparison

if TYPE_CHECKING:
    from prefray.cluster.connect import connected
    from prefray.data.pairs import Pair
    from prefray.driver.assess import evaluate
    from prefray.driver.audit import audit
    from prefray.driver.check import check
    from prefray.driver.run import Result, train
    from prefray.pipeline.generating import Generator, Judge, Replies
    from prefray.pipeline.scoring import Reference, Trainer

__all__ = [
    "Comparison",
    "Config",
    "Generator",
    "Judge",
    "Pair",
    "PrefrayError",
    "Reference",
    "Replies",
    "Result",
    "Trainer",
    "audit",
    "check",
    "connected",
    "evaluate",
    "load_config",
    "train",
]

# These bring in torch and Ray, which `--help` and a config error should not wait for.
_LAZY = {
    "audit": "driver.audit",
    "check": "driver.check",
    "connected": "cluster.connect",
    "evaluate": "driver.assess",
    "Pair": "data.pairs",
    **dict.fromkeys(["Result", "train"], "driver.run"),
    **dict.fromkeys(["Generator", "Judge", "Replies"], "pipeline.generating"),
    **dict.fromkeys(["Reference", "Trainer"], "pipeline.scoring"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'prefray' has no attribute {name!r}")
    with ExitStack() as stack:
        if gc.isenabled():  # Collecting takes a quarter of the imports' time.
            stack.callback(gc.enable)
            gc.disable()
        return getattr(import_module(f"prefray.{_LAZY[name]}"), name)
