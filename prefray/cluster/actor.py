"""Host a plain object in a Ray actor, and call it with its types intact."""

import gc
import math
import pickle
import re
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray import cloudpickle

from prefray.errors import Lost, MemoryKill, PrefrayError

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

# By default glibc returns each large tensor to the kernel, and then faults it in page by page.
MALLOC = {"mmap_threshold": 1 << 32, "trim_threshold": 1 << 40, "hugetlb": 1}
ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in MALLOC.items())}
BROKEN_LINK = re.compile(r"gloo|NCCL|c10d|Connection (closed|reset) by peer|Application timeout")
BROKEN_GPU = re.compile(r"CUDA error: (uncorrectable|unspecified launch|unknown|.*unavailable)")
START_SECONDS = 900
CAUSE_SECONDS = 3
"""How long a broken link waits for news of what broke it."""


class BrokenLink(Lost):
    """A collective failed, which usually means that another of its members did."""


@dataclass(frozen=True)
class Raised:
    error: Exception


class Host:
    """What runs in the actor's process. It knows nothing of the role that it holds."""

    role: Any = None

    def __init__(self) -> None:
        gc.disable()  # Until the role exists. Collecting takes a fifth of the imports' time.
        for chatter in ("is deprecated. Please use `torch.distributed", "Full backward hook"):
            warnings.filterwarnings("ignore", f".*{chatter}")  # From inside FSDP2 and DeepSpeed.

    def handle(self, message: bytes) -> Any:
        try:
            function, args, kwargs = pickle.loads(message)
            return function(self, *args, **kwargs)
        except Exception as error:
            return Raised(portable(error))  # Raised here, Ray would print it for each actor.


def run(_: Host, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def create(host: Host, role: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    host.role = None
    try:
        host.role = role(*args, **kwargs)
    finally:
        gc.enable()


def call(host: Host, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if host.role is None:
        raise PrefrayError("the role could not be created")
    return method(host.role, *args, **kwargs)


def encode(action: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """Pickled once for all of a team, and without Ray's cost for each small array."""
    return cloudpickle.dumps((action, args, kwargs), protocol=4)


def portable(error: Exception) -> Exception:
    cause = error.__cause__ if isinstance(error, PrefrayError) else error
    if isinstance(cause, RuntimeError) and BROKEN_LINK.search(str(cause)):
        return BrokenLink(f"a link between actors broke: {' '.join(str(cause).split()):.600}")
    if isinstance(cause, RuntimeError) and BROKEN_GPU.search(str(cause)):
        return Lost(f"a GPU failed: {str(cause).splitlines()[0]}")
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    if not isinstance(error, PrefrayError):
        error.add_note(f"\nIt was raised in an actor:\n{trace}")
    return error


@dataclass(frozen=True)
class Pending(Generic[T]):
    owner: str
    reference: Any
    timeout: float

    def result(self) -> T:
        return gather([self])[0]

    def ready(self) -> bool:
        return bool(ray.wait([self.reference], timeout=0)[0])

    def value(self) -> T:
        try:
            value = ray.get(self.reference)
        except ray.exceptions.OutOfMemoryError:
            raise MemoryKill(f"the {self.owner}'s machine ran out of memory") from None
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            cause = str(error).strip().splitlines()[-1].strip()
            raise Lost(f"the {self.owner}'s process died: {cause:.300}") from None
        except ray.exceptions.ObjectLostError:
            raise Lost(f"the {self.owner}'s node died") from None
        if isinstance(value, Raised):
            raise value.error
        return value


def gather(calls: Sequence[Pending[T]]) -> list[T]:
    """Wait for all, but raise as soon as one fails: the others may be waiting for it."""
    waiting, values = {call.reference: call for call in calls}, {}
    limit = max((call.timeout for call in calls), default=0)
    deadline, failure = time.monotonic() + limit, None
    while waiting and (left := deadline - time.monotonic()) > 0:
        for reference in ray.wait(list(waiting), timeout=min(left, 3600))[0]:
            try:
                values[reference] = waiting.pop(reference).value()
            except BrokenLink as error:
                deadline, failure = min(deadline, time.monotonic() + CAUSE_SECONDS), error
    if failure:
        raise failure
    if waiting:
        owner = next(iter(waiting.values())).owner
        raise Lost(f"the {owner} gave no answer in {limit:g} s (cluster.timeout)")
    return [values[call.reference] for call in calls]


class Actor(Generic[R]):
    """Calls return at once, and run in the order in which they were made."""

    def __init__(self, name: str, timeout: float, env: dict[str, str], /, **options: Any) -> None:
        self.name, self.timeout = name, timeout
        host: Any = ray.remote(Host)
        self.handle = host.options(runtime_env={"env_vars": ALLOCATOR | env}, **options).remote()

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
        return self.send(encode(run, function, *args, **kwargs), max(self.timeout, START_SECONDS))

    def create(self, role: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Pending[None]:
        """This has no time limit, because it may include a long download."""
        return self.send(encode(create, role, *args, **kwargs), math.inf)

    def call(
        self, method: Callable[Concatenate[R, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[T]:
        return self.send(encode(call, method, *args, **kwargs))

    def send(self, message: bytes, timeout: float | None = None) -> Pending[Any]:
        return Pending(self.name, self.handle.handle.remote(message), timeout or self.timeout)

    def release(self) -> None:
        ray.kill(self.handle)
