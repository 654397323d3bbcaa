"""The forms in which rows give two replies and a judgement."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prefray.config import Columns
from prefray.data import fields
from prefray.data.fields import BadRow, plain_name
from prefray.data.messages import Message, make_message, text_or_messages
from prefray.data.preference import Text

type Row = dict[str, Any]
MAX_REPLIES = 64

VOTES = {
    **{name.format(side): label
       for side, label in [("a", 1.0), ("b", 0.0)]
       for name in ["{}", "model_{}", "response_{}", "completion_{}", "{}_is_better"]},
    "left": 1.0, "right": 0.0, "a_is_slightly_better": 0.75, "b_is_slightly_better": 0.25,
    **dict.fromkeys(["tie", "tie_(bothbad)", "both_bad", "both_good", "equal", "draw"], 0.5),
}  # fmt: skip
WINNER_FLAGS = {"winner_model_a": 1.0, "winner_model_b": 0.0, "winner_tie": 0.5}
JSON_LIST = re.compile(r'\[\s*("|null)')
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
SCORE_KEYS = ("score", "overall_score", "rating", "reward")
REPLY_KEYS = ("completion", "response", "answer", "text", "content")


@dataclass(frozen=True)
class Candidate:
    """Two replies to a prompt, as the row has them."""

    prompt: Text | None
    first: Text
    second: Text
    label: float | None = 1.0
    """The chance that the first is the better, or None where nobody judged."""
    remarks: tuple[str, ...] = ()


def pair(row: Row, _: Columns) -> Iterator[Candidate]:
    extra = row["metadata"] if isinstance(row.get("metadata"), dict) else {}
    first, second = (
        fields.number(row.get(name, extra.get(name)), name)
        for name in ("score_chosen", "score_rejected")
    )
    tied = first is not None and first == second
    inverted = first is not None and second is not None and first < second
    remarks = ("chosen scored below rejected",) * inverted
    yield Candidate(prompt_of(row), *both(row, "chosen", "rejected"), 0.5 if tied else 1.0, remarks)


def swift(row: Row, _: Columns) -> Iterator[Candidate]:
    """ms-swift's form: a conversation that ends in the chosen reply, and the rejected one."""
    chosen, rejected = both(row, "messages", "rejected")
    if isinstance(chosen, str) or not chosen or chosen[-1]["role"] != "assistant":
        raise BadRow(
            "it has messages and rejected, but no chosen reply. Add the column chosen, or end"
            " messages with the assistant's reply"
        )
    yield Candidate(None, chosen, rejected)


def openai(row: Row, _: Columns) -> Iterator[Candidate]:
    prompt = fields.record(row["input"], "input").get("messages")
    first, second = both(row, "preferred_output", "non_preferred_output")
    yield Candidate(text_or_messages(prompt, "input.messages"), first, second)


def voted(row: Row, columns: Columns) -> Iterator[Candidate]:
    votes = {plain_name(name): label for name, label in columns.votes.items()}
    vote = plain_name(fields.text(row["vote"], "the vote")).removesuffix(".0")
    label = (VOTES | votes).get(vote)
    if vote and label is None:
        raise BadRow(
            f"the vote {vote!r:.40} is not a known one. In data.columns.votes, map each value"
            " to the chance that the first reply is better, such as {1: 1, 2: 0, same: 0.5}"
        )
    yield Candidate(prompt_of(row), *both(row, "response_a", "response_b"), label)


def flagged(row: Row, _: Columns) -> Iterator[Candidate]:
    """Chatbot Arena's export: a flag for each outcome, and each cell a JSON list of turns."""
    labels = [label for name, label in WINNER_FLAGS.items() if fields.number(row.get(name), name)]
    if len(labels) > 1:
        raise BadRow("more than one winner is flagged")
    questions = turns_of(row, "prompt")
    first, second = (
        [
            make_message(role, fields.text(content, name))
            for turn in zip(questions, turns_of(row, name), strict=False)
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
        for name in ("response_a", "response_b")
    )
    yield Candidate(None, first, second, labels[0] if labels else None)


def turns_of(row: Row, name: str) -> list[Any]:
    value = row.get(name)
    is_list = isinstance(value, list) or (isinstance(value, str) and JSON_LIST.match(value))
    return fields.items(value, name) if is_list else [value]


def scored(row: Row, columns: Columns) -> Iterator[Candidate]:
    """Every two of several replies, by score, or by rank, where lower is better."""
    replies = fields.items(row["responses"], "responses")
    if len(replies) > MAX_REPLIES:
        raise BadRow(
            f"it has {len(replies)} replies, over the limit of {MAX_REPLIES}; split the row"
        )
    if "scores" in row or "ranks" in row:
        kind, sign = ("rank", -1) if columns.ranks or "scores" not in row else ("score", 1)
        given = [fields.number(x, f"a {kind}") for x in fields.items(row[f"{kind}s"], f"{kind}s")]
        scores = [None if value is None else sign * value for value in given]
        if len(scores) != len(replies):
            raise BadRow(f"it has {len(replies)} replies and {len(scores)} {kind}s")
    elif any(isinstance(reply, str) and not reply.lstrip().startswith("{") for reply in replies):
        raise BadRow(
            "its replies have no scores; name them with data.columns.scores or data.columns.ranks"
        )
    else:
        entries = [fields.record(entry, "a reply with no scores column") for entry in replies]
        scores = [score_of(entry) for entry in entries]
        replies = [first_of(entry, REPLY_KEYS) for entry in entries]
    prompt = prompt_of(row)
    judged = zip((text_or_messages(reply, "a reply") for reply in replies), scores, strict=True)
    for (first, a), (second, b) in itertools.combinations(judged, 2):
        label = None if a is None or b is None else 0.5 if a == b else float(a > b)
        yield Candidate(prompt, first, second, label)


def score_of(entry: Row) -> float | None:
    if "rank" not in entry:
        return fields.number(first_of(entry, SCORE_KEYS), "a score")
    rank = fields.number(entry["rank"], "a rank")
    return None if rank is None else -rank


def first_of(entry: Row, names: tuple[str, ...]) -> Any:
    for name in names:
        if name in entry:
            return entry[name]
    raise BadRow(f"a reply has none of the keys {', '.join(names)}")


def prompt_of(row: Row) -> Text | None:
    return text_or_messages(row["prompt"], "prompt") if "prompt" in row else None


def conversation_in(
    row: Row, columns: Sequence[str] = (*CONVERSATION_COLUMNS, "prompt")
) -> list[Message]:
    """The row's whole conversation, if it has one in which the assistant speaks."""
    for name in columns:
        turns = text_or_messages(row.get(name), name)
        if isinstance(turns, list) and any(turn["role"] == "assistant" for turn in turns):
            return turns
    return []


def both(row: Row, first: str, second: str) -> tuple[Text, Text]:
    return text_or_messages(row[first], first), text_or_messages(row[second], second)


@dataclass(frozen=True)
class Form:
    """The columns that mark a form, and how to read it."""

    name: str
    needs: tuple[str, ...]
    read: Callable[[Row, Columns], Iterator[Candidate]]


FORMS = [
    Form("chosen and rejected", ("chosen", "rejected"), pair),
    Form("OpenAI preferences", ("input", "preferred_output", "non_preferred_output"), openai),
    Form("arena flags", ("response_a", "response_b", "winner_model_a", "winner_model_b"), flagged),
    Form("two replies and a vote", ("response_a", "response_b", "vote"), voted),
    Form("scored or ranked replies", ("responses",), scored),
    Form("ms-swift preferences", ("messages", "rejected"), swift),
]
