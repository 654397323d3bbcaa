"""Read rows as single replies: demonstrations to imitate, or replies with a thumb up or down."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from prefray.config import Columns
from prefray.data import fields
from prefray.data.fields import BadRow, is_blank, plain_name
from prefray.data.forms import (
    CONVERSATION_COLUMNS,
    Candidate,
    Form,
    Row,
    conversation_in,
    flagged,
    prompt_of,
    scored,
    voted,
)
from prefray.data.messages import text_or_messages
from prefray.data.preference import Preference, Unusable
from prefray.data.recognise import Reading, Recogniser, listing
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


class SingleRecogniser(Recogniser, ABC):
    """Reads a row's one reply as a pair of it with itself, so that all rules of pairs apply."""

    def find_form(self, row: Row) -> Form | None:
        has_completion = all(name in row for name in COMPLETION.needs)
        if has_completion and "completion" in self.mapped:
            return COMPLETION
        form, turns = super().find_form(row), conversation_in(row, CONVERSATION_COLUMNS)
        # Beside a whole conversation, an answer or a list of them is for checking it.
        if turns and turns[-1]["role"] == "assistant" and (not form or form.read is scored):
            return form if form and {"scores", "ranks"} & row.keys() else CONVERSATION
        if form or (has_completion and not is_blank(row["completion"])):
            return form or COMPLETION
        return CONVERSATION if conversation_in(row) else COMPLETION if has_completion else None

    def read_as(self, form: Form, row: Row, lost_nulls: bool) -> Reading:
        name, results = super().read_as(form, row, lost_nulls)
        if not (pairs := [found for found in results if isinstance(found, Preference)]):
            return name, results[:1]
        if form in (COMPLETION, CONVERSATION):
            return self.of_one(name, form, row, pairs[0])
        return self.of_several(name, form, pairs)

    @abstractmethod
    def of_one(self, name: str, form: Form, row: Row, found: Preference) -> Reading:
        """For a row with one reply."""

    @abstractmethod
    def of_several(self, name: str, form: Form, pairs: list[Preference]) -> Reading:
        """For a row that compares replies."""

    def what_is_missing(self, row: Row, given: Iterable[Any]) -> BadRow:
        return BadRow(
            f"it has neither messages nor a prompt and a completion: {listing(given)}. Name them"
            " with data.columns.prompt and data.columns.completion; a conversation goes under"
            " prompt. Plain text without a prompt cannot be trained on"
        )

    def is_header(self, cells: list[str]) -> bool:
        has_conversations = any(plain_name(cell) in CONVERSATION_COLUMNS for cell in cells)
        return has_conversations or super().is_header(cells)

    def thumb(self, row: Row) -> float | None:
        """None where the value is no known thumb. A blank is neither up nor down."""
        if isinstance(value := row.get("thumb"), list | dict):
            return None
        return self.thumbs.get(thumb_name(fields.text(value, "the thumb")))

    @cached_property
    def thumbs(self) -> dict[str, float]:
        """Where the user maps a scale of numbers, 1 and 0 are on that scale too."""
        own = {thumb_name(value): label for value, label in self.columns.votes.items()}
        known = THUMBS | {"_1": 0.0} if own else THUMBS
        if any(name.isdigit() and int(name) > 1 for name in own):
            known = {name: label for name, label in known.items() if not name[-1].isdigit()}
        return known | {"": 0.5} | own


def thumb_name(value: str) -> str:
    return DECORATION.sub("", plain_name(value))


class DemonstrationRecogniser(SingleRecogniser):
    """Gives one reply to imitate from each row: its only one, or the best of several."""

    def of_several(self, name: str, form: Form, pairs: list[Preference]) -> Reading:
        if form.read in (voted, flagged) and pairs[0].label == 0.5:  # Both may be bad.
            return name, [Unusable("a tie")]
        return f"the chosen side of {name}", [single(unbeaten(pairs), 1.0)]

    def of_one(self, name: str, form: Form, row: Row, found: Preference) -> Reading:
        is_judged = "thumb" in self.mapped or "completion" not in self.mapped
        if is_judged and (thumb := self.thumb(row)) is not None and thumb < 0.5:
            return name, [Unusable("a thumbs-down")]
        if form is CONVERSATION:  # Every turn of the assistant's is scored, and not the last alone.
            turns = found.prompt + found.chosen
            first = next(n for n, turn in enumerate(turns) if n and turn["role"] == "assistant")
            found = replace(found, prompt=turns[:first], chosen=turns[first:])
        return name, [single(found, 1.0)]

    def instead(self, found: Preference) -> list[Preference]:
        """Each of the assistant's turns after its own history, as the model would meet it."""
        turns, remarks = found.chosen, (*found.remarks, "split into its turns")
        spoken = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        return [
            replace(found, prompt=found.prompt + turns[:n], chosen=[turns[n]], remarks=remarks)
            for n in spoken
            if len(spoken) > 1 and "weight" not in turns[n]
        ]


class ThumbRecogniser(SingleRecogniser):
    """Gives a reply with its thumb. A pair or a ranking gives its best up and its worst down."""

    def of_several(self, name: str, form: Form, pairs: list[Preference]) -> Reading:
        if not (pairs := [p for p in pairs if p.label > 0.5 and p.chosen != p.rejected]):
            return name, [Unusable("a tie")]
        worst = unbeaten([replace(p, chosen=p.rejected, rejected=p.chosen) for p in pairs])
        return f"both sides of {name}", [single(unbeaten(pairs), 1.0), single(worst, 0.0)]

    def of_one(self, name: str, form: Form, row: Row, found: Preference) -> Reading:
        if "thumb" not in row:
            return name, [Unusable("a demonstration with no thumb")]
        if (thumb := self.thumb(row)) is None:
            raise BadRow(
                f"the thumb {row['thumb']!r:.40} is not a known one. In data.columns.votes, map"
                " each value to 1 for up, 0 for down or 0.5 for neither, such as {5: 1, 1: 0}"
            )
        found = single(found, thumb)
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
