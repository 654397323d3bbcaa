"""What runs in an actor's process: it takes messages, and answers with values or errors."""

import gc
import os
import pickle
import re
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from prefray.cluster import sigterm
from prefray.errors import ActorLost, NeedsChange, PrefrayError
from prefray.model.oom import is_out_of_memory, memory_sizes

BROKEN_LINK = re.compile(r"gloo|NCCL|c10d|Connection (closed|reset) by peer|Application timeout")
BROKEN_GPU = re.compile(r"CUDA error: (uncorrectable|unspecified launch|unknown|.*unavailable)")
LESS_MEMORY = {
    "trainer": "raise trainer.workers, set model.lora, or lower data.max_length",
    "reference": "raise reference.gpus, or lower trainer.tokens_per_pack or data.max_length",
    "generator": "raise online.tensor_parallel, or lower train.batch_size or online.max_new_tokens",
    "judge": "give it a GPU of its own with online.judge.gpus=1, or use a smaller judge",
}
"""By role, the settings that help when it runs out of memory."""


class BrokenLink(ActorLost):
    """A collective failed, which usually means that another of its members did."""


@dataclass(frozen=True)
class Raised:
    """An error on its way to the driver, as a value."""

    error: Exception


class ActorHost:
    """The one Ray actor class. It holds a worker of any kind, and knows nothing of it."""

    worker: Any = None

    def __init__(self, role: str) -> None:
        self.role = role
        sigterm.ignore_if_blocked()
        gc.disable()  # Until the worker exists. Collecting takes a fifth of the imports' time.
        for chatter in ("is deprecated. Please use `torch.distributed", "Full backward hook"):
            warnings.filterwarnings("ignore", f".*{chatter}")  # From inside FSDP2 and DeepSpeed.

    def handle(self, message: bytes) -> Any:
        try:
            function, args, kwargs = pickle.loads(message)
            return function(self, *args, **kwargs)
        except Exception as error:
            return Raised(
                portable(error, self.role)
            )  # Raised here, Ray would print it for each actor.


def run(_: ActorHost, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def create(host: ActorHost, kind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    if host.worker is not None:
        host.worker = None
        gc.collect()  # A compiled layer refers to itself.
    try:
        host.worker = kind(*args, **kwargs)
    finally:
        gc.enable()


def call(host: ActorHost, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if host.worker is None:
        raise PrefrayError("the worker could not be created")
    return method(host.worker, *args, **kwargs)


def log_in(token: str) -> None:
    """Use the driver's token for the Hugging Face hub, without storing it."""
    os.environ["HF_TOKEN"] = token


def encode(action: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """Pickled once for all of a group, and without Ray's cost for each small array."""
    return cloudpickle.dumps((action, args, kwargs), protocol=4)


def portable(error: Exception, role: str) -> Exception:
    cause = error.__cause__ if isinstance(error, PrefrayError) else error
    if isinstance(cause, RuntimeError) and BROKEN_LINK.search(str(cause)):
        return BrokenLink(f"a link between actors broke: {' '.join(str(cause).split()):.600}")
    if isinstance(cause, RuntimeError) and BROKEN_GPU.search(str(cause)):
        return ActorLost(f"a GPU failed: {str(cause).splitlines()[0]}")
    if cause and is_out_of_memory(cause):
        advice = LESS_MEMORY.get(role, "use a smaller model")
        return NeedsChange(f"the {role} ran out of memory. {memory_sizes()}. To go on, {advice}")
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    if not isinstance(error, PrefrayError):
        error.add_note(f"\nIt was raised in an actor:\n{trace}")
    return error
