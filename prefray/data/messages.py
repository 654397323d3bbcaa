"""Turn the ways that people write conversations into the messages that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from prefray.data import fields
from prefray.data.fields import BadRow
from prefray.data.padding import without_nulls

type Message = dict[str, Any]

CALLERS = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", *CALLERS], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "tool_response"], "tool"),
    "environment": "tool",
}
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
PASSED_ON = ("name", "tool_call_id", "functions", "function_calls")
TEXT_KEYS = ("content", REASONING, "functions", "function_calls")
"""Those that hold what a message says. The last two are Olmo's, for tools."""
SAYING_KEYS = {*TEXT_KEYS, *REASONING_KEYS, "value", "refusal", "tool_calls", "function_call"}
WEIGHT_KEYS = ("weight", "loss", "train")
"""As OpenAI, ms-swift and Axolotl mark a turn that is not to be trained on."""
WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
WRITTEN_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I)
TEXT_ONLY = "prefray trains on text only"


class Arguments(dict[str, Any]):
    """A call's arguments that remember the JSON text that they were given as."""

    def __init__(self, items: dict[str, Any], text: str) -> None:
        super().__init__(items)
        self.text = text


def make_message(role: str, content: str) -> Message:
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
        raise BadRow(
            f"{name} should hold messages with a role and content, not {value!r:.40}. A list is"
            " read as one conversation; several replies go under responses, with scores"
        )
    # Arrow gives every message every key that any has, so None means absent.
    given = {k: v for k, v in fields.record(value, name).items() if v is not None}
    speaker = fields.plain_name(given.get("role", given.get("from")))
    if speaker not in ROLES:
        found = f"the unknown role {speaker!r:.40}" if speaker != "none" else "no role"
        raise BadRow(f"a message in {name} has {found}")
    if not SAYING_KEYS & set(map(fields.plain_name, value)):
        raise BadRow(f"a message in {name} has no content")
    content = given.get("content", given.get("value"))
    if speaker in CALLERS:
        content = [{"type": "tool_call", "value": content}]
    result = make_message(ROLES[speaker], "")
    result |= {key: fields.text(given[key], name) for key in PASSED_ON if key in given}
    thoughts = [fields.text(given[key], name) for key in REASONING_KEYS if key in given]
    if thoughts:
        result[REASONING] = "\n".join(filter(None, dict.fromkeys(thoughts)))
    calls = fields.items(given.get("tool_calls"), name)
    if calls := calls or list(filter(None, [given.get("function_call")])):
        result["tool_calls"] = [tool_call(call, name) for call in calls]
    for part in content if isinstance(content, list) else [content]:
        add_part(result, part, name)
    result["content"] += fields.text(given.get("refusal"), name)
    if result["role"] == "assistant" and not is_trained_on(given, name):
        result["weight"] = 0
    return result


def is_trained_on(given: dict[str, Any], name: str) -> bool:
    weights = {fields.number(given.get(key), f"a message's {key}") for key in WEIGHT_KEYS}
    if others := weights - {None, 0, 1}:
        raise BadRow(f"a message in {name} should have a weight of 0 or 1, not {others.pop()}")
    return 0 not in weights


def add_part(result: Message, part: Any, name: str) -> None:
    if not isinstance(part, dict):
        result["content"] += fields.text(part, name)
        return
    kind = str(part.get("type"))
    body = part["value"] if part.get("text") is None and "value" in part else part.get("text")
    if kind in ("text", "input_text", "output_text"):
        result["content"] += fields.text(body, name)
    elif kind in REASONING_KEYS:
        result[REASONING] = result.get(REASONING, "") + fields.text(part.get(kind) or body, name)
    elif kind == "tool_call":
        calls = fields.structure(body, name)
        calls = calls if isinstance(calls, list) else [calls]
        result.setdefault("tool_calls", []).extend(tool_call(call, name) for call in calls)
    else:
        raise BadRow(f"{name} holds a part of type {kind:.40}, and {TEXT_ONLY}")


def tool_call(value: Any, name: str) -> dict[str, Any]:
    """Most templates want the arguments as an object, where OpenAI's form has them as JSON text."""
    given = fields.record(value, f"a tool call in {name}")
    call = as_function(without_nulls(given))
    function = call["function"]
    own = given["function"] if isinstance(given.get("function"), dict) else given
    if isinstance(arguments := own.get("arguments"), dict):
        function["arguments"] = arguments  # With its nulls.
    elif isinstance(arguments, str):
        with suppress(ValueError):  # A rejected reply may well hold a call that is not JSON.
            read = json.loads(arguments)
            function["arguments"] = Arguments(read, arguments) if isinstance(read, dict) else read
    return call


def tools(value: Any) -> list[dict[str, Any]] | None:
    """In a schema, only a default or a constant can be null."""
    records = (fields.record(tool, "a tool") for tool in fields.items(value, "tools"))
    return [as_function(without_nulls(tool, ("default", "const"))) for tool in records] or None


def as_function(value: dict[str, Any]) -> dict[str, Any]:
    is_wrapped = isinstance(value.get("function"), dict)
    return value if is_wrapped else {"type": "function", "function": value}
