"""A process that outlives the driver just long enough to clear away its embedded Ray.

When the driver is killed, Ray's own reaper leaves the agents running and the files in place.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def cleaned_up_folder() -> Iterator[Path]:
    """A temporary folder. It goes with the block or this process, and so do the processes that
    this one started with the folder among their arguments."""
    folder = tempfile.mkdtemp(prefix="ray")
    command = [sys.executable, "-P", __file__, folder, str(os.getpid())]
    # Leaving the block closes the pipe and waits. A session of its own keeps Ctrl-C from it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield Path(folder)


def watch(folder: str, driver: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process.
    started: set[psutil.Process] = set()
    pause = 0.3
    while not select.select([sys.stdin], [], [], pause)[0]:
        pause = min(1.1 * pause, 10)  # Ray starts its processes early, and each look has a cost.
        with suppress(psutil.Error):
            for child in psutil.Process(driver).children():
                with suppress(psutil.Error):
                    if child.pid != os.getpid() and folder in " ".join(child.cmdline()):
                        started |= {child, *child.children(recursive=True)}
    for process in started:
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has since gone to another process.
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    watch(sys.argv[1], int(sys.argv[2]))
