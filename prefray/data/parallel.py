"""Map a function over a stream on all cores, in order, with little of the stream in memory."""

import itertools
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

from prefray.data.worker import Worker

MAX_PROCESSES = 16  # About as many as one reader keeps busy.
START_SECONDS = 1.0
"""About what a worker takes to start. A stream that ends sooner starts none."""


def parallel_map[T, R](function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """This process does the work until the first worker is ready for it."""
    deadline = time.monotonic() + START_SECONDS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, MAX_PROCESSES)
    for item in items:
        if count > 1 and time.monotonic() >= deadline:
            yield from with_workers(function, itertools.chain([item], items), count)
            return
        yield function(item)


def with_workers[T, R](function: Callable[[T], R], items: Iterator[T], count: int) -> Iterator[R]:
    idle: SimpleQueue[Worker] = SimpleQueue()
    pickled = pickle.dumps(function)

    def ask(message: bytes, worker: Worker | None = None) -> Any:
        worker = worker or idle.get()
        try:
            return worker.ask(message)
        finally:
            idle.put(worker)

    def result(item: T, future: Future[R]) -> R:
        try:
            return future.result()
        except pickle.UnpicklingError:  # It holds a class that only the user's script has.
            return function(item)

    with ThreadPoolExecutor(count) as threads, ExitStack() as stack:
        for _ in range(count):
            stack.callback((worker := Worker()).stop)
            threads.submit(ask, pickled, worker)
        waiting: deque[tuple[T, Future[R]]] = deque()
        for item in items:
            if idle.empty() and not waiting:
                yield function(item)
                continue
            waiting.append((item, threads.submit(ask, pickle.dumps(item))))
            if len(waiting) > 2 * count:
                yield result(*waiting.popleft())
        yield from itertools.starmap(result, waiting)
