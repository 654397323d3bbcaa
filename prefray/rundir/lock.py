"""Keep two live runs out of one folder, without a dead one keeping out its successor."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from prefray.console import say
from prefray.errors import PrefrayError
from prefray.storage import Folder

NAME = ".lock"
BEAT_SECONDS = 5.0
MISSED_BEATS = 4


@contextmanager
def locked(folder: Folder) -> Iterator[threading.Event]:
    """The event is set if this process stood still for so long that another run took over."""
    path, ousted = folder / NAME, threading.Event()
    with ExitStack() as stack:
        if isinstance(path, Path) and lock_file(path, stack):
            stack.callback(path.unlink, missing_ok=True)
        else:
            stack.enter_context(leased(path, ousted))
        yield ousted


def lock_file(path: Path, stack: ExitStack) -> bool:
    """The kernel frees this when the process ends. False if the file system has no such locks."""
    try:
        stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
    except filelock.Timeout:
        raise in_use(path) from None
    except OSError:
        return False
    return True


def take_lease(path: Folder, mine: bytes) -> None:
    """A live run keeps rewriting the file. Watching for that needs no two clocks to agree."""
    with suppress(FileExistsError):
        with path.open("xb") as file:  # A conditional write, which only one run can win.
            file.write(mine)
        return
    if found := content(path):
        say(f"Checking whether the run that last used {path.parent} is still alive")
        for _ in range(5 * MISSED_BEATS):
            time.sleep(BEAT_SECONDS / 5)
            if content(path) not in (found, b""):
                raise in_use(path)
    path.write_bytes(mine)
    time.sleep(BEAT_SECONDS / 5)  # Of two that follow a dead run together, the later writer stays.
    if content(path) != mine:
        raise in_use(path)


@contextmanager
def leased(path: Folder, ousted: threading.Event) -> Iterator[None]:
    mine = secrets.token_hex().encode()
    take_lease(path, mine)
    done = threading.Event()

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(Exception):  # The store may be back by the next beat.
                if not content(path).startswith(mine):
                    return ousted.set()
                path.write_bytes(mine + secrets.token_hex().encode())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if not ousted.is_set():
            path.unlink(missing_ok=True)


def content(path: Folder) -> bytes:
    try:
        # In one request: a store's open file fails if the holder rewrites it meanwhile.
        return path.read_bytes() if isinstance(path, Path) else path.fs.cat_file(path.path)
    except FileNotFoundError:
        return b""


def in_use(path: Folder) -> PrefrayError:
    return PrefrayError(f"another run is using the output {path.parent}")
