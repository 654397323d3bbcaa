"""From a file, a dict and `key=value` overrides to a valid `Config`, or one clear message."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from prefray.config.names import sections, suggestion
from prefray.config.schema import Config
from prefray.errors import PrefrayError, explained
from prefray.losses import LOSSES, LossFunction

type ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
MAX_BYTES = 1 << 20


class Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so `1e-6` is a number and `007` a name."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


Loader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile("^(~|null|Null|NULL|None|)$"), None
)
Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), None)


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    return validated(overridden(source, overrides))


def load_to_check(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """A check writes nothing, so it needs no `output`."""
    return validated({"output": "output"} | overridden(source, overrides))


def overridden(source: ConfigLike, overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(source, Config):
        tree = source.as_given()
    elif isinstance(source, Mapping):
        tree = copy.deepcopy(dict(source))
    else:
        tree = migrated(read(Path(source).expanduser()))
    stages = list(tree["stages"]) if isinstance(tree.get("stages"), dict) else []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        named = re.match(r"stages\.([^.=]*)\.", override)
        if stages and named and named[1] not in stages:
            raise PrefrayError(f"there is no stage {named[1]}; the config has {', '.join(stages)}")
        apply(override, tree)
    # A heading with nothing under it means that section's defaults.
    return {k: v for k, v in tree.items() if v is not None or k not in dict(sections(Config))}


def migrated(tree: dict[str, Any]) -> dict[str, Any]:
    """Format 1 saved every setting with a run, so its files have one that no longer exists."""
    if isinstance(noise := tree.get("noise"), dict):
        noise.pop("folds", None)
    return tree


def validated(tree: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        problems = {describe(problem) for problem in error.errors()}
        raise PrefrayError("; ".join(sorted(problems))) from None


def with_own_loss(config: Config, function: LossFunction | None) -> Config:
    """The config for a user's own loss, which the `auto` recipe must not alter."""
    if function is None:
        return config
    if not callable(function):
        raise PrefrayError("loss= takes a function; to choose a loss by name, set loss.type")
    if config.loss.unit != "pairs":
        raise PrefrayError(f"loss= is a loss of pairs, and cannot replace {config.loss.type}")
    if LOSSES[config.loss.type].log_of_mean:
        raise PrefrayError(
            f"loss= cannot replace {config.loss.type}, which is not a sum over pairs;"
            " set loss.type=dpo"
        )
    return load_config(config, ["loss.type=dpo"]) if LOSSES[config.loss.type].adaptive else config


def read(path: Path) -> dict[str, Any]:
    with explained(f"cannot read {path}", OSError, UnicodeError, yaml.YAMLError, RecursionError):
        if path.stat().st_size > MAX_BYTES:
            raise PrefrayError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config")
        with path.open(encoding="utf-8-sig") as file:
            tree = yaml.load(file, Loader)
    if not isinstance(tree, dict | None):
        raise PrefrayError(f"{path} should hold settings, as `key: value` lines")
    return tree or {}


def apply(override: str, tree: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or key.startswith("-"):
        meant = suggestion(key.lstrip("-").replace("-", "_")) if key.startswith("-") else ""
        raise PrefrayError(f"an override looks like train.epochs=2, not {key}{meant}")
    *parents, leaf = key.strip().split(".")
    for parent in parents:
        below = tree.get(parent) or {}
        if isinstance(below, str) and parents[0] == "data":
            below = {"path": below}
        if not isinstance(below, dict):
            raise PrefrayError(f"cannot set {key}: {parent} is not a section")
        tree[parent] = dict(below)  # A YAML anchor may have put it in other places too.
        tree = tree[parent]
    is_yaml = text[:1] + text[-1:] in ("[]", "{}", '""', "''") or text in ("null", "None", "~", "")
    with explained(f"cannot read the value of {key}", yaml.YAMLError, RecursionError):
        tree[leaf] = yaml.load(text, Loader) if is_yaml else text


def describe(problem: Mapping[str, Any]) -> str:
    parts = [str(part) for part in problem["loc"] if not isinstance(part, int)]
    key = ".".join(parts)
    if problem["type"] == "extra_forbidden":
        return f"unknown setting {key}{suggestion(key)}"
    if problem["type"] == "missing":
        return f"{'model.name' if key == 'model' else key} is required"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        message = "should be a section of settings"
    elif problem["type"] == "value_error" and isinstance(problem["input"], dict):
        return message
    for union, number in [("loss.epsilon", ""), ("data.eval_share", " between 0 and 1")]:
        if key.startswith(f"{union}."):  # Each side of a union reports, under its own name.
            key, message = union, f"should be auto or a number{number}"
    value = problem["input"]
    return f"{key} {message}" + ("" if isinstance(value, dict | list) else f" (got {value})")
