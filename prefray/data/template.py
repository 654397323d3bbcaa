"""Apply a tokenizer's chat template, on a fixed date."""

import datetime
import json
import re
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from prefray.data.messages import Message, make_message
from prefray.data.preference import Unusable
from prefray.errors import PrefrayError

DATE_FIELD = re.compile(r"%[-_^]?[a-zA-Z]")


class ChatTemplate:
    """A tokenizer's chat template, and what it shows of itself on a sample conversation."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: datetime.date | None) -> None:
        self.tokenizer, self.date = tokenizer, date or datetime.date.today()
        own = tokenizer.chat_template
        named = own.values() if isinstance(own, dict) else [own or ""]
        self.source = "".join(dated(source, self.date) for source in named)
        self.turn_end = self.marker_after([])
        """The token with which it closes the assistant's last turn, if it does."""
        self.earlier_turn_end = self.marker_after([make_message("user", "?")])

    def __call__(self, turns: list[Message], options: dict[str, Any], opened: bool) -> str:
        """`opened` adds what starts the assistant's next turn."""
        if not self.source:
            raise PrefrayError(
                "the data holds conversations, and the tokenizer has no chat template;"
                " give it one with model.chat_template"
            )
        source = self.tokenizer.get_chat_template(tools=options.get("tools"))
        fixed = {"chat_template": dated(source, self.date), "add_generation_prompt": opened}
        try:
            return self.tokenizer.apply_chat_template(
                turns, **options | fixed | {"tokenize": False}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable(f"the chat template refuses it: {error!s:.100}") from error

    def marker_after(self, following: list[Message]) -> str | None:
        """The first added token after an assistant's text."""
        if not self.source:
            return None
        try:
            sample = self(
                [make_message("user", "?"), make_message("assistant", "!sample!"), *following],
                {},
                False,
            )
        except Unusable:
            return None
        added = {token.content for token in self.tokenizer.added_tokens_decoder.values()}
        found = any_of({self.tokenizer.eos_token, *added}).findall(sample.partition("!sample!")[2])
        return next((token for token in found if token.strip()), None)


@lru_cache(maxsize=16)
def dated(source: str, date: datetime.date) -> str:
    """transformers passes a template no functions, so a macro takes the place of its clock."""
    if "strftime_now" not in source:
        return source
    fields = sorted(set(DATE_FIELD.findall(source)))
    filters = "".join(f" | replace('{f}', {json.dumps(date.strftime(f))})" for f in fields)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
