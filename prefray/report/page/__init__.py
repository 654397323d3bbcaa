"""report.html: a run at a glance, in one page that needs no network and no script."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from prefray.errors import explained
from prefray.report.page import figures, words
from prefray.report.page.findings import findings
from prefray.report.page.headline import facts, tiles
from prefray.report.page.read import Run, read_run
from prefray.rundir.ownership import OwnedFiles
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
        OwnedFiles(folder).write("report.html", render(read_run(folder)).encode())
    return folder / "report.html"


def render(run: Run) -> str:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (words.cut, words.interval, words.number, words.percent)
    environment.filters |= {function.__name__: function for function in filters}
    page = environment.get_template("page.html").render(
        run=run, facts=facts(run), tiles=tiles(run), findings=findings(run), figures=figures
    )
    return words.visible(page)
