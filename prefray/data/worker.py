"""A new Python process that applies one function to whatever it is sent.

multiprocessing would either fork a process that has threads, which can deadlock, or run the
user's script again in each worker.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from prefray.errors import PrefrayError


class Worker:
    """The parent's end of such a process, which ends when its connection closes."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | settings,
                process_group=0,  # Ctrl-C is for the parent.
            )

    def ask(self, message: bytes) -> Any:
        """The first message is the function, and each later one an item for it."""
        try:
            self.connection.send_bytes(message)
            result, error = self.connection.recv()
        except (EOFError, OSError):
            raise PrefrayError(
                "a process that prepares the data died. If it was killed for lack of memory, free"
                " some and run the command again"
            ) from None
        if error:
            raise error
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def serve(connection: Connection) -> None:
    function: Callable[[Any], Any] = pickle.loads(connection.recv_bytes())
    gc.freeze()  # What the imports have made need not be looked through again and again.
    connection.send((None, None))
    while True:
        message = connection.recv_bytes()
        answer: tuple[Any, Exception | None]
        try:
            answer = function(unpickled(message)), None
        except Exception as error:
            answer = None, error
        connection.send(answer)


def unpickled(message: bytes) -> Any:
    try:
        return pickle.loads(message)
    except (AttributeError, ImportError) as error:
        raise pickle.UnpicklingError(error) from None


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
