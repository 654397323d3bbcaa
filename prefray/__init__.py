"""Train language models on preferences, with each role on its own Ray actors."""

import gc
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefray.config import Config, load_config
from prefray.errors import PrefrayError
from prefray.losses import Comparison

if TYPE_CHECKING:
    from prefray.api.audit import audit
    from prefray.api.check import check
    from prefray.api.evaluate import evaluate
    from prefray.api.export import export
    from prefray.api.generating import Generator, Judge, Replies
    from prefray.api.plan import plan
    from prefray.api.scoring import Reference, Trainer
    from prefray.api.train import Result, train
    from prefray.cluster.connect import connected
    from prefray.data.pairs import Pair
    from prefray.report.compare import compare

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
    "compare",
    "connected",
    "evaluate",
    "export",
    "load_config",
    "plan",
    "train",
]

# These bring in torch and Ray, which `--help` and a config error should not wait for.
_LAZY = {
    "audit": "api.audit",
    "check": "api.check",
    "connected": "cluster.connect",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "plan": "api.plan",
    "compare": "report.compare",
    "Pair": "data.pairs",
    **dict.fromkeys(["Result", "train"], "api.train"),
    **dict.fromkeys(["Generator", "Judge", "Replies"], "api.generating"),
    **dict.fromkeys(["Reference", "Trainer"], "api.scoring"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'prefray' has no attribute {name!r}")
    with ExitStack() as stack:
        if gc.isenabled():  # Collecting takes a quarter of the imports' time.
            stack.callback(gc.enable)
            gc.disable()
        return getattr(import_module(f"prefray.{_LAZY[name]}"), name)
