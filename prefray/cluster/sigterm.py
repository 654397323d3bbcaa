"""Keep SIGTERM from ending a private Ray, which the driver needs in order to save the run.

Slurm, systemd and `timeout` send it to every process of a job, and not to the driver alone.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def blocked() -> Iterator[None]:
    """Processes that start in the block, and theirs, never get the signal."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_if_blocked() -> None:
    """For an actor, which must outlast the signal while what its role starts must not."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would be inherited too.
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
