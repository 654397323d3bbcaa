"""Take an output folder for a job, unless it holds another run's work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefray.config import Config
from prefray.driver.identity import LOSS_CODE, as_before, differences, with_commits
from prefray.driver.job import Job
from prefray.driver.online.plan import JUDGE
from prefray.driver.output import Output
from prefray.errors import PrefrayError
from prefray.report.console import say, status
from prefray.report.describe import data_lines


class Claim(NamedTuple):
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
    with output.opened():
        if output.has_run():
            config = as_before(config, output.recorded()[0])
        with status("Preparing the data"):
            job = prepare(config)
            found = contents(job)
        say(*data_lines(job.report))
        refuse_another_run(output, job, found)
        yield Claim(job, output, found)


def refuse_another_run(output: Output, job: Job, found: dict[str, Any]) -> None:
    if not output.has_run():
        return
    config, before = output.recorded()
    mended = [] if output.summary() else [JUDGE, LOSS_CODE]  # Either may be what stopped the run.
    changed = [name for name, now in found.items() if before.get(name) != now]
    changes = differences(config, job.config) + [
        f"{name} changed, from {before.get(name)} to {found[name]}"
        for name in changed
        if name not in mended
    ]
    if changes:
        raise PrefrayError(
            f"the output {output.name} holds a different run: {'; '.join(changes)}."
            " Undo that to resume it, or choose another output"
        )
    for name in changed:
        say(f"{name.capitalize()} has changed, and the run goes on with the new one")
