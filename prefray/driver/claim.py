"""Take an output folder for a job, unless it holds another run's work."""

import datetime
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefray.config import Config
from prefray.driver.identity import (
    as_before,
    changed_contents,
    differences,
    flat,
    with_commits,
)
from prefray.driver.job import Job
from prefray.driver.output import RECORD, Output
from prefray.errors import NeedsChange, PrefrayError
from prefray.errors.redact import MASK
from prefray.report.console import say, status
from prefray.report.describe import data_lines

MASKED = re.compile(rf"^{MASK}$|'{MASK}'|://{MASK}@|\?{MASK}")


class Claim(NamedTuple):
    """A job, with the output that it has been given."""

    job: Job
    output: Output
    contents: dict[str, Any]

    def record(self) -> str:
        """Returns the run's id."""
        return self.output.record(with_commits(self.job), self.contents)


@contextmanager
def claimed(
    config: Config, prepare: Callable[[Config], Job], contents: Callable[[Job], dict[str, Any]]
) -> Iterator[Claim]:
    output = Output(config.output)
    output.refuse_if_unsafe()
    refuse_masked(config)
    with output.opened():
        if output.has_run():
            config = as_before(config, output.recorded().config)
        with status("Preparing the data"):
            job = prepare(with_date(config, output))
            found = contents(job)
        say(*data_lines(job.report))
        refuse_another_run(output, job, found)
        try:
            yield Claim(job, output, found)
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
    data = config.data.model_copy(update={"date": date})
    return config.model_copy(update={"data": data})


def refuse_masked(config: Config) -> None:
    for key, value in flat(config.model_dump()):
        if MASKED.search(str(value)):
            raise PrefrayError(
                f"{key} has {MASK} in place of a secret, since a run's files keep none;"
                f" give it again, as in {key}=..."
            )


def refuse_another_run(output: Output, job: Job, found: dict[str, Any]) -> None:
    """A run that stopped for want of a change gives way to the changed one."""
    if not output.has_run():
        return
    before = output.recorded()
    changed = changed_contents(before, job, found)
    if not output.summary() and changed.pop("judge", ""):  # It may be what stopped the run.
        say("The judge has changed, and the run goes on with the new one")
    if not (changes := [*differences(before.config, job.config), *changed.values()]):
        return
    if before.needs_change and "command" not in changed:
        return output.start_over()
    raise PrefrayError(
        f"the output {output.name} holds a different run: {'; '.join(changes)}."
        " Undo that to resume it, or choose another output"
    )
