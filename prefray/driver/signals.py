"""Let Ctrl-C and SIGTERM end a run between two updates, where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from prefray.console import say

CHECKPOINT = "Stopping, with a checkpoint. To stop at once without one, press Ctrl-C twice"


class Signals:
    """Notes the signals that come during a block, for `check` to raise where that is safe."""

    def __init__(self, notice: str = CHECKPOINT) -> None:
        self.notice = notice
        self.received: list[int] = []
        self.before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self.before = {n: signal.signal(n, self.note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(self, number: int, _: FrameType | None) -> None:
        self.received.append(number)
        if self.insisted:
            raise KeyboardInterrupt
        if len(self.received) == 1:
            say(self.notice)

    @property
    def insisted(self) -> bool:
        """Schedulers repeat SIGTERM, so only a second Ctrl-C gives up the checkpoint."""
        return self.received.count(signal.SIGINT) > 1

    def check(self) -> None:
        if signal.SIGINT in self.received:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received[0])


@contextmanager
def deferred() -> Iterator[None]:
    """A signal reaches its usual handler once the block is done."""
    notice = "Stopping after this call. To stop at once and lose the weights, press Ctrl-C twice"
    signals = Signals(notice)
    try:
        with signals:
            yield
    finally:
        if signals.received and not signals.insisted:
            signal.raise_signal(signals.received[0])
