"""Check that a template's text shows what the messages hold.

A message's words may be in the text by chance, and a template may write arguments in a syntax of
its own. So the check is also made on a probe: the same conversation with unique labels for text.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from prefray.data.messages import REASONING, TEXT_KEYS, Message
from prefray.data.preference import TextGroup

LABEL = re.compile(r"probe\d+x")
THINKING_TAG = re.compile(r"\A\s*<think>\s*")
SWITCHES = re.compile(r"/(?:no_think|think|system_override)")
"""Words of a system message that a template obeys, and does not print."""


def probe(group: TextGroup) -> TextGroup:
    labels = (f"probe{number}x" for number in itertools.count())

    def labelled(value: Any) -> Any:
        if isinstance(value, dict):
            return {k if is_text(v) else next(labels): labelled(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(labelled, value))
        return next(labels) if is_text(value) else value

    def function(entry: dict[str, Any]) -> dict[str, Any]:
        own = entry["function"]
        changed = {key: labelled(own[key]) for key in ("name", "arguments") if key in own}
        return entry | {"function": own | changed}

    def message(turn: Message) -> Message:
        result = turn | {key: labelled(turn[key]) for key in TEXT_KEYS if key in turn}
        if "tool_calls" in turn:
            result["tool_calls"] = list(map(function, turn["tool_calls"]))
        return result

    options = group.template_options
    if options.get("tools"):
        options = options | {"tools": list(map(function, options["tools"]))}
    prompt, *replies = (list(map(message, turns)) for turns in (group.prompt, *group.replies))
    return TextGroup(prompt, replies, chat=True, template_options=options)


def is_text(value: Any) -> bool:
    """Any other argument keeps its value, and has the label for its name."""
    return isinstance(value, str) and bool(value.strip())


def shows(text: str, turns: list[Message]) -> bool:
    """A template may change the white space or write a text as JSON, and no more."""
    missing = [part for turn in turns for part in parts_of(turn) if part not in text]
    bare = squeezed(text) if missing else ""
    for part in missing:
        escaped = (json.dumps(part, ensure_ascii=only)[1:-1] for only in (False, True))
        if not any(squeezed(way) in bare for way in (part, *escaped)):
            return False
    return True


def prints_python(text: str, turns: list[Message]) -> bool:
    """A template that wants arguments as JSON text may print an object as Python does."""
    given = (call["function"].get("arguments") for call in calls_in(turns))
    return any(isinstance(each, dict) and each and repr(each) in text for each in given)


def parts_of(turn: Message) -> Iterator[str]:
    for text in (turn[key] for key in TEXT_KEYS if key in turn):
        if turn["role"] == "system":
            yield from SWITCHES.split(text)
        else:  # The generation prompt may hold the tag that opens the reasoning.
            yield THINKING_TAG.sub("", text) if turn["role"] == "assistant" else text
    for call in turn.get("tool_calls", []):
        yield from LABEL.findall(str(call["function"]))


def calls_in(turns: list[Message]) -> Iterator[dict[str, Any]]:
    return (call for turn in turns for call in turn.get("tool_calls", []))


def names(functions: Any) -> list[str]:
    return [str(entry["function"].get("name", "")) for entry in functions or []]


def without_reasoning(turn: Message) -> Message:
    if turn["role"] != "assistant":
        return turn
    answer = turn["content"].rpartition("</think>")[2]
    return {key: value for key, value in turn.items() if key != REASONING} | {"content": answer}


def squeezed(text: str) -> str:
    return "".join(text.split())
