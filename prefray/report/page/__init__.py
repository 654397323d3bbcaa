"""report.html: a run at a glance, in one page that needs no network and no script."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from prefray.errors import explained
from prefray.errors.redact import redact
from prefray.report import learned
from prefray.report.page import figures, words
from prefray.report.page.findings import findings
from prefray.report.page.headline import facts, tiles
from prefray.report.page.read import Run, read_run
from prefray.rundir.ownership import OwnedFiles
from prefray.rundir.record import RECORD, STAGES, read_stages
from prefray.storage import Folder, folder_at


def write_report(output: str) -> Folder:
    """Write report.html from the records in a run's or an audit's folder, and return its path.

    Raises:
        PrefrayError: If the folder holds no run, or cannot be read or written.
    """
    folder = folder_at(output)
    # An object store's client has errors of its own, such as for missing credentials.
    kinds = (OSError, ValueError, KeyError, TypeError) if isinstance(folder, Path) else (Exception,)
    with explained(f"cannot make a report of {output}", *kinds):
        OwnedFiles(folder).write("report.html", page_of(folder).encode())
    return folder / "report.html"


def page_of(folder: Folder) -> str:
    if not (folder / STAGES).exists():
        run = read_run(folder)
        return render(run.name, [run], {})
    stages = {
        name: read_run(folder / name) if (folder / name / RECORD).exists() else None
        for name in read_stages(folder)
    }
    return render(redact(folder.name), list(filter(None, stages.values())), stages)


def render(name: str, runs: list[Run], stages: dict[str, Run | None]) -> str:
    return filled("page.html", name=name, runs=runs, stages=stages)


def filled(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (words.cut, words.interval, words.number, words.percent)
    environment.filters |= {function.__name__: function for function in filters}
    environment.globals |= {
        "facts": facts,
        "tiles": tiles,
        "findings": findings,
        "figures": figures,
        "verdicts": learned.HEADLINES,
        "verdict_detail": learned.verdict_detail,
    }
    return words.visible(environment.get_template(template).render(values))
