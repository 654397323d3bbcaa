"""Turn the ways that people write conversations into the messages that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from prefray.data import fields
from prefray.data.fields import BadRow

type Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")
WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
WRITTEN_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I)
TEXT_ONLY = "prefray trains on text only"


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def text_or_messages(value: Any, name: str) -> str | list[Message]:
    if isinstance(value, str) and is_written_conversation(value):
        value = fields.structure(value, name)
    if isinstance(value, dict):
        return [message(value, name)]
    if isinstance(value, list | tuple):
        return [message(item, name) for item in value]
    return fields.text(value, name)


def is_written_conversation(text: str) -> bool:
    """Tables, and many Parquet files, hold a list of messages as text."""
    return bool(WRITTEN_MESSAGES.match(text) and WRITTEN_ROLE.search(text))


def message(value: Any, name: str) -> Message:
    if not isinstance(value, dict):
        raise BadRow(f"{name} should hold messages with a role and content, not {value!r:.40}")
    # Arrow gives every message every key that any has, so None means absent.
    given = {k: v for k, v in fields.record(value, name).items() if v is not None}
    speaker = fields.plain_name(given.get("role", given.get("from")))
    if speaker not in ROLES:
        found = f"the unknown role {speaker!r:.40}" if speaker != "none" else "no role"
        raise BadRow(f"a message in {name} has {found}")
    if not {"content", "value", "tool_calls"} & set(map(fields.plain_name, value)):
        raise BadRow(f"a message in {name} has no content")
    content = given.get("content", given.get("value"))
    if speaker == "function_call":
        content = [{"type": "tool_call", "value": content}]
    result = say(ROLES[speaker], "")
    result |= {key: fields.text(given[key], name) for key in PASSED_ON if key in given}
    if calls := fields.items(given.get("tool_calls"), name):
        result["tool_calls"] = [tool_call(call, name) for call in calls]
    for part in content if isinstance(content, list) else [content]:
        add_part(result, part, name)
    return result


def add_part(result: Message, part: Any, name: str) -> None:
    if not isinstance(part, dict):
        result["content"] += fields.text(part, name)
        return
    kind = str(part.get("type"))
    body = part["value"] if part.get("text") is None and "value" in part else part.get("text")
    if kind in ("text", "input_text", "output_text"):
        result["content"] += fields.text(body, name)
    elif kind == "reasoning":
        result["reasoning_content"] = result.get("reasoning_content", "") + fields.text(body, name)
    elif kind == "tool_call":
        calls = fields.structure(body, name)
        calls = calls if isinstance(calls, list) else [calls]
        result.setdefault("tool_calls", []).extend(tool_call(call, name) for call in calls)
    else:
        raise BadRow(f"{name} holds a part of type {kind:.40}, and {TEXT_ONLY}")


def tool_call(value: Any, name: str) -> dict[str, Any]:
    """Templates want the arguments as an object, where OpenAI's form has them as JSON text."""
    call = as_function(fields.record(value, f"a tool call in {name}"))
    function = call["function"]
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError):  # A rejected reply may well hold a call that is not JSON.
            function["arguments"] = json.loads(function["arguments"])
    return call


def tools(value: Any) -> list[dict[str, Any]] | None:
    return [
        as_function(fields.record(tool, "a tool")) for tool in fields.items(value, "tools")
    ] or None


def as_function(value: dict[str, Any]) -> dict[str, Any]:
    value = without_nulls(value)
    return (
        value
        if isinstance(value.get("function"), dict)
        else {"type": "function", "function": value}
    )


def without_nulls(value: Any) -> Any:
    """Arrow pads objects with the keys of their neighbours, which would reach the prompt."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
