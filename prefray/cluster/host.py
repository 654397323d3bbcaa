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
from prefray.errors import ActorLost, PrefrayError

BROKEN_LINK = re.compile(r"gloo|NCCL|c10d|Connection (closed|reset) by peer|Application timeout")
BROKEN_GPU = re.compile(r"CUDA error: (uncorrectable|unspecified launch|unknown|.*unavailable)")


class BrokenLink(ActorLost):
    """A collective failed, which usually means that another of its members did."""


@dataclass(frozen=True)
class Raised:
    """An error on its way to the driver, as a value."""

    error: Exception


class ActorHost:
    """It knows nothing of the role that it holds."""

    role: Any = None

    def __init__(self) -> None:
        sigterm.ignore_if_blocked()
        gc.disable()  # Until the role exists. Collecting takes a fifth of the imports' time.
        for chatter in ("is deprecated. Please use `torch.distributed", "Full backward hook"):
            warnings.filterwarnings("ignore", f".*{chatter}")  # From inside FSDP2 and DeepSpeed.

    def handle(self, message: bytes) -> Any:
        try:
            function, args, kwargs = pickle.loads(message)
            return function(self, *args, **kwargs)
        except Exception as error:
            return Raised(portable(error))  # Raised here, Ray would print it for each actor.


def run(_: ActorHost, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def create(host: ActorHost, role: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    if host.role is not None:
        host.role = None
        gc.collect()  # A compiled layer refers to itself.
    try:
        host.role = role(*args, **kwargs)
    finally:
        gc.enable()


def call(host: ActorHost, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if host.role is None:
        raise PrefrayError("the role could not be created")
    return method(host.role, *args, **kwargs)


def log_in(token: str) -> None:
    """Use the driver's token for the Hugging Face hub, without storing it."""
    os.environ["HF_TOKEN"] = token


def encode(action: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """Pickled once for all of a team, and without Ray's cost for each small array."""
    return cloudpickle.dumps((action, args, kwargs), protocol=4)


def portable(error: Exception) -> Exception:
    cause = error.__cause__ if isinstance(error, PrefrayError) else error
    if isinstance(cause, RuntimeError) and BROKEN_LINK.search(str(cause)):
        return BrokenLink(f"a link between actors broke: {' '.join(str(cause).split()):.600}")
    if isinstance(cause, RuntimeError) and BROKEN_GPU.search(str(cause)):
        return ActorLost(f"a GPU failed: {str(cause).splitlines()[0]}")
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    if not isinstance(error, PrefrayError):
        error.add_note(f"\nIt was raised in an actor:\n{trace}")
    return error
