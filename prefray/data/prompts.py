"""Read prompts: from any rows that offline training reads, or from rows with no replies.

They are kept as pairs whose replies are empty, so they are cached, counted, split and ordered by
the code that does so for pairs.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from prefray.config import Columns, DataConfig
from prefray.data.convert import Entry, Raw, batched, line, located, raw_rows
from prefray.data.digest import text_digest
from prefray.data.fields import BadRow
from prefray.data.forms import Candidate, Form, Row, prompt_of, scored
from prefray.data.groups import Ids
from prefray.data.messages import Message
from prefray.data.pairset import PairSet
from prefray.data.parallel import parallel_map
from prefray.data.pieces import NO_REPLY, Piece, Tokenised
from prefray.data.preference import Preference, TextGroup, Unusable
from prefray.data.prepare import Preparer
from prefray.data.recognise import PROMPTS_ALONE, Recogniser
from prefray.data.sources import RowReader
from prefray.data.store import stored_table
from prefray.data.table import SCHEMA
from prefray.data.text import readable


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt to generate from, as tokens and as the row has it."""

    row: int
    ids: Ids
    messages: list[Message]
    chat: bool
    """Whether the chat template renders the messages. If not, their contents are joined."""
    template_options: dict[str, Any]
    source: Row
    """The row as the input has it, for a judge that needs another column."""

    @property
    def text(self) -> str:
        """As a judge reads it: the text or the one question, or else the turns with their roles."""
        if self.chat:
            return readable(self.messages)
        return "".join(message["content"] for message in self.messages)


def prompt_at(prompts: PairSet, index: int) -> Prompt:
    pair = prompts[index]
    return Prompt(pair.row, pair.prompt, **json.loads(prompts.cell("record", index)))


def alone(row: Row, _: Columns) -> Iterator[Candidate]:
    """A conversation that ends in an answer, as data for fine-tuning does, loses that answer."""
    prompt = prompt_of(row) or ""
    while isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    yield Candidate(prompt, "a", "b")


ALONE = Form(PROMPTS_ALONE, ("prompt",), alone)


class PromptRecogniser(Recogniser):
    """Reads rows for their prompts."""

    def __init__(self, columns: Columns, chat: bool, strings_as_chat: bool = False) -> None:
        super().__init__(columns, chat, strings_as_chat)
        self.forms.append(ALONE)

    def find_form(self, row: Row) -> Form | None:
        """A list of answers that makes no pair is the judge's business."""
        form = super().find_form(row)
        if not (form and form.read is scored and "prompt" in row):
            return form
        with suppress(BadRow):
            if next(scored(row, self.columns), None):
                return form
        return ALONE

    def complete(self, row: Row, candidate: Candidate) -> Preference | Unusable:
        """A prompt is of use even where nobody judged its replies."""
        return super().complete(row, replace(candidate, label=1.0))


class PromptPreparer(Preparer):
    """Reads sources as tokenised prompts, through the cache."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        cache: Path | None,
        max_new_tokens: int,
    ) -> None:
        super().__init__(config, tokenizer, max_length, cache)
        self.allowed = max_length - min(max_new_tokens, max_length // 2)

    def table(self, part: RowReader, columns: Columns, strings_as_chat: bool) -> pa.Table:
        chat = self.config.chat_template, strings_as_chat

        def key() -> str:
            return text_digest("prompts", self.allowed, part.digest(), columns, chat, self.recipe)

        recogniser = PromptRecogniser(columns, *chat)
        return stored_table(self.cache, key, partial(self.write, part, recogniser))

    def write(self, part: RowReader, recogniser: Recogniser, path: Path) -> None:
        convert = partial(self.converted, part.name, recogniser)
        with pa.ipc.new_file(path, SCHEMA) as writer:
            for table in parallel_map(convert, batched(raw_rows(part, recogniser))):
                writer.write_table(table)

    def converted(self, name: str, recogniser: Recogniser, rows: list[Raw]) -> pa.Table:
        lines = [self.line(name, recogniser, raw) for raw in rows]
        return pa.Table.from_pylist(lines, SCHEMA)

    def line(self, name: str, recogniser: Recogniser, raw: Raw) -> dict[str, Any]:
        try:
            form, (found, *_) = recogniser.read(raw.value)
        except BadRow as error:
            raise located(error, name, raw.place, raw.row) from None
        try:
            if isinstance(found, Unusable):
                raise found
            found = replace(found, chosen=[], rejected=[], label=1.0, remarks=())
            tokenised = self.fitted(found)
        except Unusable as reason:
            return line(Entry(raw.row, form, [reason]), [reason])
        record = {
            "messages": found.prompt,
            "chat": found.chat,
            "template_options": found.template_options,
            "source": {str(column): value for column, value in raw.value.items()},
        }
        entry = Entry(raw.row, form, [found])
        return line(entry, [tokenised]) | {"record": json.dumps(record, default=str)}

    def fitted(self, found: Preference) -> Tokenised:
        """Drop the oldest exchanges until a reply has room, as offline training does."""
        tokeniser, turns = self.tokeniser, found.prompt
        if not any(turn["content"].strip() for turn in turns):
            raise Unusable("empty prompt")
        group = TextGroup(turns, [], found.chat, found.template_options)
        ids = tokeniser.prompt_ids(group, turns)
        if len(ids) > self.allowed:
            turns = tokeniser.latest_turns(group, self.allowed)
            ids = tokeniser.prompt_ids(group, turns)
        if len(ids) >= tokeniser.max_length:
            raise Unusable("prompt too long")
        return Tokenised(Piece.of_prompt(ids, cut=turns is not found.prompt), NO_REPLY, NO_REPLY)
