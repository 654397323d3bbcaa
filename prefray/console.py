"""Messages for people go to standard error, which leaves standard output to results."""

from contextlib import AbstractContextManager, nullcontext

from rich.console import Console

from prefray.errors.redact import redact

# Messages quote users' text, which must not be read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(*lines: str) -> None:
    for line in lines:
        console.print(printable(line))


def status(message: str) -> AbstractContextManager[object]:
    return console.status(message) if console.is_interactive else nullcontext()


def printable(text: str) -> str:
    """Without secrets, and with control characters spelled out so as not to drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in redact(text))
