"""Call a plain object in a Ray actor, with its types intact."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

import ray
from huggingface_hub import constants, get_token

from prefray.cluster.host import ActorHost, BrokenLink, Raised, call, create, encode, log_in, run
from prefray.errors import ActorLost, MemoryKill

# By default glibc returns each large tensor to the kernel, and then faults it in page by page.
MALLOC = {"mmap_threshold": 1 << 32, "trim_threshold": 1 << 40, "hugetlb": 1}
ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in MALLOC.items())}
START_SECONDS = 900
CAUSE_SECONDS = 3
"""How long a broken link waits for news of what broke it."""


@dataclass(frozen=True)
class Pending[T]:
    """The answer to a call, which may not have come yet."""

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
            raise ActorLost(f"the {self.owner}'s process died: {cause:.300}") from None
        except ray.exceptions.ObjectLostError:
            raise ActorLost(f"the {self.owner}'s node died") from None
        if isinstance(value, Raised):
            raise value.error
        return value


def gather[T](calls: Sequence[Pending[T]]) -> list[T]:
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
        raise ActorLost(f"the {owner} gave no answer in {limit:g} s (cluster.timeout)")
    return [values[call.reference] for call in calls]


class Actor[R]:
    """A handle on one actor. Calls return at once, and run in the order in which they were made."""

    def __init__(self, name: str, timeout: float, env: dict[str, str], /, **options: Any) -> None:
        self.name, self.timeout = name, timeout
        host: Any = ray.remote(ActorHost)
        self.handle = host.options(runtime_env={"env_vars": ALLOCATOR | env}, **options).remote(
            name
        )
        # As a call, since Ray logs and shows an actor's `runtime_env`.
        if not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and (token := get_token()):
            self.run(log_in, token)

    def run[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[T]:
        return self.send(encode(run, function, *args, **kwargs), max(self.timeout, START_SECONDS))

    def create[**P](
        self, kind: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[None]:
        """This has no time limit, because it may include a long download."""
        return self.send(encode(create, kind, *args, **kwargs), math.inf)

    def call[**P, T](
        self, method: Callable[Concatenate[R, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[T]:
        return self.send(encode(call, method, *args, **kwargs))

    def send(self, message: bytes, timeout: float | None = None) -> Pending[Any]:
        return Pending(self.name, self.handle.handle.remote(message), timeout or self.timeout)

    def release(self) -> None:
        ray.kill(self.handle)
