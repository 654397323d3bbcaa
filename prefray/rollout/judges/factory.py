"""What the driver finds out about a judge before anything starts, and hands to its actors."""

import json
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from prefray.config.online import JudgeConfig
from prefray.data.digest import name_of, text_digest
from prefray.errors import PrefrayError, needs_extra
from prefray.errors.redact import redact_tree
from prefray.model.load import Precision
from prefray.model.source import locate
from prefray.rollout.judges.base import JudgeBackend
from prefray.rollout.judges.classifier import ClassifierJudge, label_index
from prefray.rollout.judges.function import Code, FunctionJudge, JudgeFunction
from prefray.rollout.judges.llm import LlmJudge

TRUSTED_HOSTS = ("api.openai.com", "localhost", "127.0.0.1", "::1")
type JudgeFactory = Callable[[Precision], JudgeBackend]
"""Makes the judge, in the process that is to hold it."""


def judge_factory(config: JudgeConfig, function: JudgeFunction | None = None) -> JudgeFactory:
    """`function` takes the place of `judge.path`."""
    if config.type == "function":
        code = function if function is not None else config.path and Code.at(config.path)
        if code is None or isinstance(code, str):
            raise PrefrayError("a judge is required, such as judge: {path: rewards.py:score}")
        return lambda _: FunctionJudge(code, config.options)
    if function is not None:
        raise PrefrayError(f"the config's judge of type {config.type} has no effect with judge=")
    if config.stage:
        raise PrefrayError("judge.stage has no effect without stages; set judge.name")
    if config.type == "classifier":
        model = locate(str(config.name))
        label_index(model, config.label)
        return partial(ClassifierJudge, model, config.label)
    if not find_spec("openai"):
        raise needs_extra("openai", "a judge of type llm")
    key = api_key(config)
    return lambda _: LlmJudge(config, key)


def api_key(config: JudgeConfig) -> SecretStr:
    """OpenAI's key goes to another party only if the config names it."""
    if not config.api_key_env:
        is_trusted = urlsplit(str(config.url)).hostname in TRUSTED_HOSTS
        return SecretStr(os.environ.get("OPENAI_API_KEY", "").strip() if is_trusted else "")
    if not (key := os.environ.get(config.api_key_env, "").strip()):
        raise PrefrayError("the environment variable that judge.api_key_env names is not set")
    return SecretStr(key)


def judge_digest(config: JudgeConfig, function: JudgeFunction | None) -> str:
    """Changes with what the judge would say, but not with its keys.

    A function from Python or from a module counts by its name alone; see `is_opaque`.
    """
    identity = name_of(function) if function is not None else identity_of(config)
    if config.path and function is None and (imports := Code.at(config.path).imports()):
        identity = identity, imports
    return digest_with(redact_tree(settings_of(config)), identity)


def is_opaque(config: JudgeConfig, function: JudgeFunction | None) -> bool:
    """Whether the judge may have changed although its digest has not."""
    return function is not None or bool(config.path and Code.at(config.path).source is None)


def is_judge_of_format_1(now: JudgeConfig, before: JudgeConfig, digest: str | None) -> bool:
    """A digest of format 1 includes the keys, and the bytecode of a function from Python."""
    if redact_tree(settings_of(now)) != redact_tree(settings_of(before)):
        return False
    from_python = now.type == "function" and not (now.path or before.path)
    return from_python or digest_with(settings_of(before), identity_of(now)) == digest


def identity_of(config: JudgeConfig) -> object:
    if config.path:
        code = Code.at(config.path)
        return code.source or code.where, code.name
    return locate(str(config.name)).digest if config.type == "classifier" else config.name


def settings_of(config: JudgeConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ("type", "label", "criteria", "options")}


def digest_with(settings: dict[str, Any], identity: object) -> str:
    options = json.dumps(settings["options"], sort_keys=True, default=lambda v: type(v).__name__)
    return text_digest(settings["type"], identity, settings["label"], settings["criteria"], options)
