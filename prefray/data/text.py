"""A pair's text: as a row that prefray reads back, and as a person reads it."""

import json
from typing import Any

from prefray.data.messages import REASONING, Message
from prefray.data.pairset import PairSet
from prefray.data.preference import Preference, Text

PARTS = ("prompt", "chosen", "rejected")


def written(preference: Preference) -> str:
    """JSON of the simplest row that gives the same tokens."""
    row: dict[str, Any] = {}
    for part in PARTS:
        turns = getattr(preference, part)
        row[part] = turns if preference.chat else "".join(turn["content"] for turn in turns)
    if preference.template_options:
        row["chat_template_kwargs"] = preference.template_options
    return json.dumps(row, default=str)


def row_of(pairs: PairSet, index: int) -> dict[str, Any]:
    row: dict[str, Any] = json.loads(pairs.table["text"][int(pairs.lines[index])].as_py())
    return row


def readable(text: Text) -> str:
    """Speakers are named where there are several turns."""
    if isinstance(text, str):
        return text
    if len(text) == 1:
        return said(text[0])
    return "\n\n".join(f"{turn['role'].capitalize()}: {said(turn)}" for turn in text)


def said(turn: Message) -> str:
    calls = (json.dumps(call, ensure_ascii=False) for call in turn.get("tool_calls", []))
    reasoning = turn.get(REASONING)
    return "\n".join(filter(None, [reasoning, turn["content"], *calls]))
