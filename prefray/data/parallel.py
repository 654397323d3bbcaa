"""Map a function over a stream on all cores, in order, with little of the stream in memory."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from prefray.errors import explained

MAX_PROCESSES = 16  # About as many as one reader keeps busy.
FEW_ITEMS = 2

work: Callable[[Any], Any]
"""Set in each worker."""


def parallel_map[T, R](function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    first = list(itertools.islice(items, FEW_ITEMS + 1))
    if len(first) <= FEW_ITEMS:
        yield from map(function, first)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, MAX_PROCESSES)
    # Forked workers start at once, and do not run the user's script again as spawned ones would.
    pool = ProcessPoolExecutor(
        count, multiprocessing.get_context("fork"), start_worker, (function,)
    )
    with pool, explained("a process that prepares the data died", BrokenProcessPool):
        waiting: deque[Future[R]] = deque()
        for item in itertools.chain(first, items):
            waiting.append(pool.submit(call, item))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def start_worker(function: Callable[[Any], Any]) -> None:
    global work
    work = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # Collecting the parent's objects would copy every page that holds one.
    threading.Thread(target=end_with_parent, daemon=True).start()


def end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def call(item: Any) -> Any:
    return work(item)
