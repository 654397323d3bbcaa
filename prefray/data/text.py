"""A pair's text: as a row that prefray reads back, and as a person reads it."""

import json
from typing import Any

from prefray.data.messages import REASONING, Message
from prefray.data.pairset import PairSet
from prefray.data.preference import Preference, Text
from prefray.data.table import SIDES


def written(preference: Preference, side: str) -> str:
    """JSON of a prompt or a reply, as the simplest row that gives the same tokens has it."""
    turns = getattr(preference, side)
    text = turns if preference.chat else "".join(turn["content"] for turn in turns)
    options = preference.template_options if side == "prompt" else {}
    return json.dumps([text, options], default=str)


def row_of(pairs: PairSet, index: int) -> dict[str, Any]:
    parts = [json.loads(pairs.table.parts["text"][part].as_py()) for part in pairs.parts[index]]
    row, options = {side: text for side, (text, _) in zip(SIDES, parts, strict=True)}, parts[0][1]
    return row | {"chat_template_kwargs": options} if options else row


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
