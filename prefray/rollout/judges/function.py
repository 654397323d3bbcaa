"""A judge written in Python."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from prefray.data.prompts import Prompt
from prefray.errors import PrefrayError, explained

type JudgeFunction = Callable[..., Any]
"""`score(prompts, replies)` or `prefer(prompts, first, second)`, or a class that is called so."""
EXTRAS: dict[str, Callable[[Prompt], Any]] = {
    "messages": lambda prompt: prompt.messages,
    "rows": lambda prompt: prompt.source,
}
"""Given only to a function that has a parameter of this name."""


@dataclass(frozen=True)
class Code:
    """A file's text travels with it, so the judge may run on a node that cannot see the file."""

    where: str
    name: str
    source: bytes | None = None

    @classmethod
    def at(cls, path: str) -> "Code":
        where, _, name = path.rpartition(":")
        if not where.endswith(".py"):
            return cls(where, name)
        file = Path(where).expanduser().absolute()
        with explained(f"cannot read the judge {where}", OSError, SyntaxError, ValueError):
            source = file.read_bytes()
            compile(source, file, "exec")
        return cls(str(file), name, source)

    def imports(self) -> list[bytes]:
        """The text of each file beside this one that it imports, directly or through another."""
        if self.source is None:
            return []
        finder = ModuleFinder([str(Path(self.where).parent)])
        with explained(f"cannot read what the judge {self.where} imports", OSError, SyntaxError):
            finder.run_script(self.where)
            files = {vars(module)["__file__"] for module in finder.modules.values()}
            return [Path(file).read_bytes() for file in sorted(files - {None, self.where})]

    def load(self) -> JudgeFunction:
        with explained(f"cannot load the judge {self.where}:{self.name}", Exception):
            if self.source is None:
                return getattr(importlib.import_module(self.where), self.name)
            file = Path(self.where)
            module = sys.modules[f"judge_{file.stem}"] = ModuleType(f"judge_{file.stem}")
            module.__file__ = self.where
            sys.path.append(str(file.parent))  # For the files beside it.
            exec(compile(self.source, file, "exec"), vars(module))
            return getattr(module, self.name)


class FunctionJudge:
    """Calls a user's function or class with the arguments that it asks for."""

    def __init__(self, code: Code | JudgeFunction, options: dict[str, Any]) -> None:
        function: Any = code.load() if isinstance(code, Code) else code
        with explained("cannot set up the judge", Exception):
            if inspect.isclass(function):
                function, options = function(**options), {}
            signature = inspect.signature(function)
        self.function, self.options = function, options
        self.extras = [name for name in EXTRAS if name in signature.parameters]
        # By name, since any other third parameter would get a reply where it expects a column.
        self.pairwise = list(signature.parameters)[1:3] == ["first", "second"]
        try:
            signature.bind(*range(2 + self.pairwise), **dict.fromkeys(self.extras), **options)
        except TypeError:
            raise PrefrayError(
                "a judge takes (prompts, replies) or (prompts, first, second), then each of"
                f" judge.options, and `rows` for the input's columns; this one takes {signature}"
            ) from None
        self.runner = asyncio.Runner()  # One loop for good: a class may keep what is bound to it.

    def __call__(self, prompts: list[Prompt], *replies: list[str]) -> Sequence[Any]:
        extras = {name: list(map(EXTRAS[name], prompts)) for name in self.extras}
        texts = [prompt.text for prompt in prompts]
        answers = self.function(texts, *replies, **extras, **self.options)
        return self.runner.run(answers) if inspect.iscoroutine(answers) else answers
