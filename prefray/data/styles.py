"""The ways to hand one conversation to chat templates, which differ in what they take."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prefray.data.messages import REASONING, REASONING_KEYS, Arguments, Message
from prefray.data.preference import TextGroup

THINKING_ON = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True, slots=True)
class MessageStyle:
    """How messages and options are written for a template."""

    content_as_parts: bool = False
    thinking_on: bool = False
    arguments_as_text: bool = False

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        return THINKING_ON | given if self.thinking_on else given

    def message(self, turn: Message) -> Message:
        if turn.get(REASONING):
            turn = turn | dict.fromkeys(REASONING_KEYS, turn[REASONING])
        if self.arguments_as_text and "tool_calls" in turn:
            turn = turn | {"tool_calls": list(map(with_text_arguments, turn["tool_calls"]))}
        if self.content_as_parts:
            turn = turn | {"content": [{"type": "text", "text": turn["content"]}]}
        return turn


def styles(group: TextGroup) -> Iterator[MessageStyle]:
    """Those that make a difference to this group, the most usual first."""
    yield MessageStyle()
    replies = list(itertools.chain.from_iterable(group.replies))
    calls = any("tool_calls" in turn for turn in group.prompt + replies)
    choices = (sorted({False, matters}) for matters in (True, has_reasoning(replies), calls))
    yield from itertools.starmap(
        MessageStyle, itertools.islice(itertools.product(*choices), 1, None)
    )


def has_reasoning(turns: list[Message]) -> bool:
    return any(turn.get(REASONING) or "</think>" in turn["content"] for turn in turns)


def with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, Arguments):
        arguments = arguments.text
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
