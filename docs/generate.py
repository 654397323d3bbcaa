"""Write the table of settings in configuration.md from the schema: python -m docs.generate"""

import ast
import inspect
import itertools
import json
import re
import textwrap
from pathlib import Path
from typing import Literal, get_args, get_origin

from prefray.config import Config
from prefray.config.names import sections

PAGE = Path(__file__).with_name("configuration.md")
TABLE = re.compile(r"\| Key \| Default \| Meaning \|\n(\|.*\n)*")
ELSEWHERE = {"data.train", "data.eval", "data.columns", "online.offline_data", "eval.win_rate"}
"""Their parts are described with them, and not one by one."""


def meanings(section):
    """Each field's docstring."""
    found = {}
    for kind in reversed(section.__mro__):
        if kind.__module__.startswith("prefray"):
            body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
            for field, after in itertools.pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[field.target.id] = " ".join(after.value.value.split())
    return found


def choices(annotation):
    if get_origin(annotation) is not Literal:
        return ""
    *others, last = (f"`{value}`" for value in get_args(annotation))
    return f" It is {', '.join(others)} or {last}."


def rows(section, prefix=""):
    below, told = dict(sections(section)), meanings(section)
    for name, field in section.model_fields.items():
        key = prefix + name
        if name in told or name not in below:
            default = field.get_default(call_default_factory=True)
            shown = json.dumps(default).strip('"') if isinstance(default, str | int | float) else ""
            shown = "required" if field.is_required() else shown and f"`{shown}`"
            yield f"| `{key}` | {shown} | {told[name]}{choices(field.annotation)} |"
        if name in below and key not in ELSEWHERE:
            yield from rows(below[name], f"{key}.")


def page():
    table = "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows(Config), ""])
    return TABLE.sub(lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
