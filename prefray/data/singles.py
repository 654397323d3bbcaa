"""Read rows as single replies: demonstrations to imitate, or replies with a thumb up or down."""

import re
from collections.abc import Iterator
from dataclasses import replace

from prefray.config import Columns
from prefray.data import fields
from prefray.data.fields import BadRow, is_blank, plain_name
from prefray.data.forms import (
    CONVERSATION_COLUMNS,
    Candidate,
    Form,
    Row,
    conversation_in,
    prompt_of,
)
from prefray.data.messages import text_or_messages
from prefray.data.preference import Preference, Unusable
from prefray.data.recognise import Recogniser
from prefray.losses import Unit

UP = ("1", "+1", "+", "true", "t", "yes", "y", "up", "good", "positive", "pos", "like", "liked",
      "upvote", "helpful", "desirable", "chosen", "accepted", "👍")  # fmt: skip
DOWN = ("0", "_", "false", "f", "no", "n", "down", "bad", "negative", "neg", "dislike", "disliked",
        "downvote", "unhelpful", "not_helpful", "undesirable", "rejected", "👎")  # fmt: skip
THUMBS = dict.fromkeys(UP, 1.0) | dict.fromkeys(DOWN, 0.0) | {"_1": -1.0, "neutral": 0.5}
"""By `plain_name`, which writes a minus as `_`. A file with -1 may mean neither thumb by 0."""
DECORATION = re.compile(r"thumbs?_?(?=up|down)|^:|:$|\.0$|[\U0001f3fb-\U0001f3ff\ufe0f]")
"""What may surround a thumb: as in `:thumbs_up:`, `1.0`, or an emoji's skin tone."""


def completion(row: Row, _: Columns) -> Iterator[Candidate]:
    reply = text_or_messages(row["completion"], "completion")
    yield Candidate(prompt_of(row), reply, reply)


def conversation(row: Row, _: Columns) -> Iterator[Candidate]:
    yield Candidate(None, turns := conversation_in(row), turns)


COMPLETION = Form("prompt and completion", ("prompt", "completion"), completion)
CONVERSATION = Form("conversations", (), conversation)


class SingleRecogniser(Recogniser):
    """Reads a row's one reply as a pair of it with itself, so that all rules of pairs apply."""

    def find_form(self, row: Row) -> Form | None:
        has_completion = all(name in row for name in COMPLETION.needs)
        if has_completion and "completion" in self.mapped:
            return COMPLETION
        if form := super().find_form(row):
            return form
        if has_completion and not is_blank(row["completion"]):
            return COMPLETION
        return CONVERSATION if conversation_in(row) else COMPLETION if has_completion else None

    def is_header(self, cells: list[str]) -> bool:
        has_conversations = any(plain_name(cell) in CONVERSATION_COLUMNS for cell in cells)
        return has_conversations or super().is_header(cells)

    def thumb(self, row: Row) -> float | None:
        """None where the value is no known thumb. A blank is neither up nor down."""
        if isinstance(value := row.get("thumb"), list | dict):
            return None
        name = DECORATION.sub("", plain_name(fields.text(value, "the thumb")))
        own = {plain_name(key): label for key, label in self.columns.votes.items()}
        return (THUMBS | {"": 0.5} | ({"_1": 0.0} if own else {}) | own).get(name)


class DemonstrationRecogniser(SingleRecogniser):
    """Gives one reply to imitate from each row: its only one, or the best of several."""

    def read_as(
        self, form: Form, row: Row, lost_nulls: bool
    ) -> tuple[str, list[Preference | Unusable]]:
        name, results = super().read_as(form, row, lost_nulls)
        if not (pairs := [found for found in results if isinstance(found, Preference)]):
            return name, results[:1]
        if form not in (COMPLETION, CONVERSATION):
            best = unbeaten(pairs)
            return f"the chosen side of {name}", [single(best, 1.0)]
        is_judged = "thumb" in self.mapped or "completion" not in self.mapped
        if is_judged and (thumb := self.thumb(row)) is not None and thumb < 0.5:
            return name, [Unusable("a thumbs-down")]
        (found,) = pairs
        if form is CONVERSATION:  # Every turn of the assistant's is scored, and not the last alone.
            turns = found.prompt + found.chosen
            first = next(n for n, turn in enumerate(turns) if n and turn["role"] == "assistant")
            found = replace(found, prompt=turns[:first], chosen=turns[first:])
        return name, [single(found, 1.0)]


class ThumbRecogniser(SingleRecogniser):
    """Gives a reply with its thumb. A pair or a ranking gives its best up and its worst down."""

    def read_as(
        self, form: Form, row: Row, lost_nulls: bool
    ) -> tuple[str, list[Preference | Unusable]]:
        name, results = super().read_as(form, row, lost_nulls)
        if not (pairs := [found for found in results if isinstance(found, Preference)]):
            return name, results[:1]
        if form not in (COMPLETION, CONVERSATION):
            if not (pairs := [p for p in pairs if p.label > 0.5 and p.chosen != p.rejected]):
                return name, [Unusable("a tie")]
            best = unbeaten(pairs)
            worst = unbeaten([replace(p, chosen=p.rejected, rejected=p.chosen) for p in pairs])
            sides = [single(best, 1.0), single(worst, 0.0)]
            return f"both sides of {name}", [*sides]
        if "thumb" not in row:
            return name, [Unusable("a demonstration")]
        if (thumb := self.thumb(row)) is None:
            raise BadRow(
                f"the thumb {row['thumb']!r:.40} is not a known one. In data.columns.votes, map"
                " each value to 1 for up, 0 for down or 0.5 for neither, such as {5: 1, 1: 0}"
            )
        found = single(pairs[0], thumb)
        return f"{name} with thumbs", [Unusable("no thumb") if thumb == 0.5 else found]


def unbeaten(pairs: list[Preference]) -> Preference:
    """The first pair whose chosen reply loses in no other."""
    losers = {repr(pair.rejected) for pair in pairs if pair.label > 0.5}
    return next((pair for pair in pairs if repr(pair.chosen) not in losers), pairs[0])


def single(found: Preference, label: float) -> Preference:
    return replace(found, rejected=[], label=label, is_single=True)


RECOGNISERS: dict[Unit, type[Recogniser]] = {
    "pairs": Recogniser,
    "demonstrations": DemonstrationRecogniser,
    "thumbs": ThumbRecogniser,
}
