"""Take an output folder for a run, unless it holds another run's work."""

import datetime
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefray.config import Config, load_config
from prefray.config.names import flat
from prefray.console import say, status
from prefray.data.account import data_lines
from prefray.errors import DifferentRun, NeedsChange, PrefrayError
from prefray.errors.redact import MASK
from prefray.rundir.identity import (
    as_before,
    changed_contents,
    differences,
    with_commits,
)
from prefray.rundir.output import RECORD, Output
from prefray.spec.run import RunSpec

MASKED = re.compile(rf"^{MASK}$|'{MASK}'|://{MASK}@|\?{MASK}")


class OpenRun(NamedTuple):
    """A run, with the output folder that it holds the lock on."""

    spec: RunSpec
    output: Output
    contents: dict[str, Any]

    def record(self) -> str:
        """Returns the run's id."""
        return self.output.record(with_commits(self.spec), self.contents)


@contextmanager
def open_run(
    config: Config,
    prepare: Callable[[Config], RunSpec],
    contents: Callable[[RunSpec], dict[str, Any]],
) -> Iterator[OpenRun]:
    output = Output(config.output)
    output.refuse_if_unsafe()
    refuse_masked(config)
    with output.opened():
        if output.has_run():
            config = as_before(config, output.recorded().config)
        with status("Preparing the data"):
            spec = prepare(with_date(config, output))
            found = contents(spec)
        say(*data_lines(spec.report))
        refuse_another_run(output, spec, found)
        try:
            yield OpenRun(spec, output, found)
        except NeedsChange as error:
            if not output.has_run():
                raise
            output.amend_record(needs_change=True)
            raise type(error)(
                f"{error}. With other settings or data, the run starts again in this output,"
                " and its work so far moves to backup/"
            ) from None


def with_date(config: Config, output: Output) -> Config:
    """Chat templates see the run's first day as today. In format 1, run.json's age tells it."""
    started = (output.folder / RECORD).stat().st_mtime if output.has_run() else time.time()
    date = config.data.date or datetime.date.fromtimestamp(started)
    return load_config(config, [f"data.date={date}"])


def refuse_masked(config: Config) -> None:
    for key, value in flat(config.model_dump()):
        if MASKED.search(str(value)):
            raise PrefrayError(
                f"{key} has {MASK} in place of a secret, since a run's files keep none;"
                f" give it again, as in {key}=..."
            )


def refuse_another_run(output: Output, spec: RunSpec, found: dict[str, Any]) -> None:
    """A run that stopped for want of a change gives way to the changed one."""
    if not output.has_run():
        return
    before = output.recorded()
    changed = changed_contents(before, spec, found)
    if not output.summary() and changed.pop("judge", ""):  # It may be what stopped the run.
        say("The judge has changed, and the run goes on with the new one")
    if not (changes := [*differences(before.config, spec.config), *changed.values()]):
        return
    if before.needs_change and "command" not in changed:
        return output.start_over()
    raise DifferentRun(
        f"the output {output.name} holds a different run: {'; '.join(changes)}."
        " Undo that to resume it, or choose another output",
        "; ".join(changes),
    )
