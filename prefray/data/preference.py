"""The one record that every form becomes, and where a conversation's prompt ends."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from prefray.data.fields import BadRow
from prefray.data.messages import Message, make_message

type Text = str | list[Message]

MARKER = re.compile(r"(\n\n(?:Human|Assistant):)")
OPENING = re.compile(r"\s*Human:")
"""Apart from `MARKER`, which is found much faster since it starts with fixed text."""
# Two letters of scripts that put spaces between words, which those from U+2E80 on do not.
WORD_LETTERS = re.compile(r"[^\W\u2e80-\U0010ffff]{2}")
ASSISTANT = "\n\nAssistant:"


class Unusable(Exception):
    """A pair that cannot teach anything. It is skipped, and counted under this reason."""


@dataclass(frozen=True, slots=True)
class Preference:
    """A prompt, two replies and their label, as messages."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    chat: bool
    """Whether the chat template renders the messages. If not, their contents are joined."""
    label: float = 1.0
    weight: float = 1.0
    template_options: dict[str, Any] = field(default_factory=dict)
    annotator: str | None = None
    id: str | None = None
    from_strings: bool = False
    """Whether the row gave its prompt and replies as plain strings."""
    remarks: tuple[str, ...] = ()
    """What the pair is counted under, though it is kept."""
    is_single: bool = False
    """A demonstration or a thumb has only `chosen`, and its label is above 0.5 if that is good."""

    def with_label(self, label: float) -> "Preference":
        """`label` is the chance that `chosen` is better; the likelier winner ends up chosen."""
        if label < 0.5:
            return replace(self, chosen=self.rejected, rejected=self.chosen, label=1 - label)
        return self if label == self.label else replace(self, label=label)


@dataclass(frozen=True, eq=False)
class TextGroup:
    """A prompt and the replies that a row gives to it, as messages."""

    prompt: list[Message]
    replies: list[list[Message]]
    chat: bool
    template_options: dict[str, Any]


def preference(prompt: Text | None, chosen: Text, rejected: Text, *, chat: bool) -> Preference:
    """Without a prompt, or with one that the replies repeat, the replies hold the conversation."""
    if isinstance(chosen, list) or isinstance(rejected, list) or isinstance(prompt, list):
        return from_messages(prompt, as_turns(chosen, "assistant"), as_turns(rejected, "assistant"))
    if not all(is_transcript(side, preamble=not prompt) for side in (chosen, rejected)):
        if prompt is None:
            prompt, chosen, rejected = split_text(chosen, rejected, chat)
        if not (is_transcript(prompt, preamble=True) and prompt.rstrip().endswith(ASSISTANT)):
            replies = [make_message("assistant", chosen)], [make_message("assistant", rejected)]
            return Preference([make_message("user", prompt)], *replies, chat)
        chosen, rejected = prompt + chosen, prompt + rejected
    return from_turns(transcript(chosen, chat), transcript(rejected, chat), chat)


def as_turns(value: Text, role: str) -> list[Message]:
    return [make_message(role, value)] if isinstance(value, str) else value


def from_messages(
    prompt: Text | None, chosen: list[Message], rejected: list[Message]
) -> Preference:
    before = as_turns(prompt, "user") if prompt else []
    if before in ([], chosen, rejected):  # One side may hold the conversation for both.
        sides = with_history(chosen, rejected), with_history(rejected, chosen)
        if sides != (chosen, rejected):
            return from_turns(*sides, chat=True)
    if all(not reply or reply[0]["role"] == "assistant" for reply in (chosen, rejected)) and before:
        return Preference(before, chosen, rejected, chat=True)

    def whole(reply: list[Message]) -> list[Message]:
        starts_itself = reply and reply[0]["role"] != "assistant"
        if starts_itself and (isinstance(prompt, str) or all(turn in reply for turn in before)):
            return reply
        repeated = max(n for n in range(len(before) + 1) if before[len(before) - n :] == reply[:n])
        return before + reply[repeated:]

    return from_turns(whole(chosen), whole(rejected), chat=True)


def with_history(reply: list[Message], other: list[Message]) -> list[Message]:
    """A reply alone answers the last user's turn of a whole conversation, as in ms-swift."""
    asked = [index for index, turn in enumerate(other) if turn["role"] == "user"]
    is_alone = reply and reply[0]["role"] == "assistant" and reply[:1] != other[:1]
    if not (is_alone and asked and other[0]["role"] != "assistant"):
        return reply
    return other[: asked[-1] + 1] + reply


def from_turns(chosen: list[Message], rejected: list[Message], chat: bool) -> Preference:
    """Split two conversations at the last assistant's turn whose history they share."""
    end = None
    for index, (first, second) in enumerate(zip(chosen, rejected, strict=False)):
        if index and first["role"] == second["role"] == "assistant":
            end = index
        if first != second:
            break
    if end is None:
        answered = all(any(m["role"] == "assistant" for m in side) for side in (chosen, rejected))
        raise Unusable("no shared prompt" if answered else "empty reply")
    return Preference(chosen[:end], chosen[end:], rejected[end:], chat)


def is_transcript(text: str, preamble: bool) -> bool:
    opens = text.lstrip().startswith("Human:") or (preamble and "\n\nHuman:" in text)
    return opens and ASSISTANT in text


def transcript(text: str, chat: bool) -> list[Message]:
    """An HH transcript's turns. As raw text they join to give it back, markers unscored."""
    opening = OPENING.match(text)
    parts = (
        ["", opening[0], *MARKER.split(text[opening.end() :])] if opening else MARKER.split(text)
    )
    turns = [make_message("system", parts[0].strip() if chat else parts[0])] if parts[0] else []
    for marker, content in zip(parts[1::2], parts[2::2], strict=True):
        role = "assistant" if marker == ASSISTANT else "user"
        if chat:
            turns.append(make_message(role, content.strip()))
        elif role == "user":
            turns.append(make_message(role, marker + content))
        else:
            turns += [make_message("marker", marker), make_message(role, content)]
    return turns


def split_text(chosen: str, rejected: str, chat: bool) -> tuple[str, str, str]:
    """The prompt is the whole words that two texts start with."""
    if chat:
        raise BadRow(
            "there is no prompt to put in a chat. Name its column with data.columns.prompt or, if"
            " chosen and rejected each start with the prompt, set data.chat_template=false"
        )
    end = len(common(chosen, rejected))
    while end and (chosen[end - 1].isspace() or any(in_word(t, end) for t in (chosen, rejected))):
        end -= 1
    if not end:
        raise Unusable("no shared prompt")
    return chosen[:end], chosen[end:], rejected[end:]


def in_word(text: str, place: int) -> bool:
    return bool(WORD_LETTERS.match(text, place - 1))


def common(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
