"""The errors that users can act on."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prefray.errors.redact import redact


class PrefrayError(Exception):
    """A fault in the input or the environment. Its message is complete without a traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class NeedsChange(PrefrayError):
    """The run is stuck with these settings and data, so it may start again with others."""


class UpdateRefused(NeedsChange):
    """A batch could not be used. The weights are those from before it, and worth saving."""


class DifferentRun(PrefrayError):
    """The output holds the work of a run with other settings, data or models."""

    def __init__(self, message: str, changes: str = "its length has changed") -> None:
        super().__init__(message)
        self.changes = changes


class ActorLost(PrefrayError):
    """An actor died or hung, through no fault of the run's. Building it again may help."""


class MemoryKill(ActorLost):
    """Ray ended an actor because its machine was out of memory."""


def needs_extra(extra: str, purpose: str) -> PrefrayError:
    return PrefrayError(
        f'{purpose} needs the {extra} extra. In prefray\'s folder, run: pip install ".[{extra}]"'
    )


@contextmanager
def explained(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn the given kinds of exception into a `PrefrayError` that starts with `context`."""
    try:
        yield
    except ActorLost:
        raise
    except kinds as error:
        if isinstance(error, PrefrayError) and str(error).startswith(redact(context)):
            raise
        cause = None if quotes_a_secret(error) else error  # A traceback would print it.
        raise PrefrayError(f"{context}: {str(error).strip()}") from cause


def quotes_a_secret(error: BaseException) -> bool:
    """Whether the message of the error, or of any that led to it, does."""
    lines = traceback.format_exception(error, limit=0)
    return any(redact(line) != line for line in lines)


def name_rows(rows: Sequence[int], limit: int = 64) -> str:
    more = " and more" if len(rows) > limit else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, sorted(rows)[:limit]))}{more}"
