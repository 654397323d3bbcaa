"""Have actors work in a thread of their own, while they go on answering calls."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Concatenate

from prefray.cluster.actor import Actor, Pending, gather
from prefray.errors import ActorLost

PAUSE_SECONDS = 0.02
thread = ThreadPoolExecutor(1, "background")
started: list[Future[Any]] = []
"""In an actor's process. There is one at a time."""


def begin[R, **P](
    worker: R,
    prepare: Callable[Concatenate[R, P], Callable[[], Any]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> None:
    """Call in an actor. `prepare` does what cannot wait, and returns the rest of the work."""
    started[:] = [thread.submit(prepare(worker, *args, **kwargs))]


def outcome() -> list[Any]:
    """The result in a list, which is empty until there is one. Training waits behind this call."""
    return [work.result() for work in wait(started, timeout=0).done]


def results(actors: Sequence[Actor[Any]], patience: float) -> list[Any]:
    """Wait for what each has begun."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        calls: list[Pending[list[Any]]] = [actor.run(outcome) for actor in actors]
        if all(found := gather(calls)):
            return [result for (result,) in found]
        time.sleep(PAUSE_SECONDS)
    raise ActorLost(f"the {actors[0].name} did not finish with its files in {patience:g} s")
