"""From a preference to the text that the model reads, and which parts of it are scored."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from prefray.data.messages import Message, say
from prefray.data.preference import Preference, Unusable, common
from prefray.errors import PrefrayError

BREAK = "\ud800"
"""Put inside a special token that a message merely quotes. No valid text holds this character."""


@dataclass(frozen=True, slots=True)
class Rendering:
    """The prompt with one reply."""

    text: str
    unscored: list[tuple[int, int]]
    """Where a user or a tool speaks inside the reply."""


@dataclass(frozen=True, slots=True)
class Rendered:
    prompt: str
    replies: list[Rendering]
    chat: bool


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token is None:
            raise PrefrayError("the tokenizer has no end-of-sequence token to end a reply with")
        self.tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token
        added = tokenizer.added_tokens_decoder.values()
        special = {self.eos, *(token.content for token in added if token.special)}
        self.special = any_of(special)
        self.initials = {token[0] for token in special}
        self.turn_end = self.find_turn_end(any_of(special | {token.content for token in added}))

    def find_turn_end(self, added: re.Pattern[str]) -> str | None:
        """The token with which the template closes an assistant's turn, if it does."""
        try:
            sample = self.template([say("user", "?"), say("assistant", "!sample!")], {}, False)
        except Unusable:
            return None
        markers = (token for token in added.findall(sample.partition("!sample!")[2]))
        return next((token for token in markers if token.strip()), None)

    def __call__(self, preference: Preference) -> Rendered:
        prompt = self.text(preference, preference.prompt, opened=True)
        sides = (preference.chosen, preference.rejected)
        return Rendered(prompt, [self.reply(preference, prompt, s) for s in sides], preference.chat)

    def reply(self, preference: Preference, prompt: str, reply: list[Message]) -> Rendering:
        spoken = [index for index, turn in enumerate(reply) if turn["role"] == "assistant"]
        if not spoken:
            raise Unusable("empty reply")
        *earlier, last = reply = reply[: spoken[-1] + 1]
        content = last["content"]
        for marker in (self.eos, self.turn_end if preference.chat else None):
            if marker and content.rstrip().endswith(marker):
                content = content.rstrip().removesuffix(marker)
        reply = [*earlier, last | {"content": content}]
        if not any(is_said(reply[index]) for index in spoken):
            raise Unusable("empty reply")

        def upto(index: int, opened: bool) -> str:
            return self.text(preference, preference.prompt + reply[:index], opened)

        text = upto(len(reply), opened=False)
        if preference.chat and not self.shows(text, must_show(reply, preference)):
            raise Unusable("the chat template leaves out tools, reasoning or text")

        def turn_start(index: int, opened: str) -> int:
            """A template may open a turn with more than it puts before a finished one."""
            if text.startswith(opened):
                return len(opened)
            if not text.startswith(common(opened, upto(index, opened=False))):
                raise Unusable("the chat template rewrites earlier turns")
            return len(common(opened, text))

        start, unscored = turn_start(0, prompt), []
        for previous, index in itertools.pairwise(spoken):
            closed = upto(previous + 1, opened=False)
            if text.startswith(closed):
                end = len(closed)
            elif self.turn_end and self.turn_end in text[start:]:
                end = text.index(self.turn_end, start) + len(self.turn_end)
            else:
                raise Unusable("the chat template rewrites earlier turns")
            start = turn_start(index, upto(index, opened=True))
            unscored.append((end, start))
        if not preference.chat or not (self.turn_end or self.special.search(text, start)):
            text += self.eos
        elif self.turn_end not in (None, self.eos) and text.rstrip().endswith(self.eos):
            text = text.rstrip().removesuffix(self.eos)  # One end marker is enough.
        return Rendering(text, unscored)

    def text(self, preference: Preference, turns: list[Message], opened: bool) -> str:
        """`opened` adds what starts the assistant's next turn."""
        if not preference.chat:
            return "".join(turn["content"] for turn in turns)
        if not self.tokenizer.chat_template:
            raise PrefrayError(
                "the data holds conversations, and the tokenizer has no chat template"
            )
        quoted = [self.quote(turn) for turn in turns]
        return self.template(quoted, self.quote(preference.template_options), opened)

    def template(self, turns: list[Message], options: dict[str, Any], opened: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, **options | {"tokenize": False, "add_generation_prompt": opened}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable(f"the chat template refuses it: {error!s:.100}") from error

    def shows(self, text: str, parts: Iterable[str]) -> bool:
        """A template may change the white space, and no more."""
        missing = ["".join(part.split()) for part in map(self.quote, parts) if part not in text]
        return not missing or all(map("".join(text.split()).__contains__, missing))

    def quote(self, value: Any) -> Any:
        """Keep users' text as text: a special token written in a message must not end a turn."""
        if isinstance(value, str):
            if not any(map(value.__contains__, self.initials)):
                return value
            return self.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self.quote(item) for key, item in value.items()}
        return [self.quote(item) for item in value] if isinstance(value, list) else value


def must_show(reply: list[Message], preference: Preference) -> Iterator[str]:
    """What a template that knows nothing of tools or reasoning would drop without a word."""
    yield from (reply[-1].get(key, "") for key in ("content", "reasoning_content"))
    calls = [call for turn in reply for call in turn.get("tool_calls", [])]
    for tool in (*calls, *preference.template_options.get("tools", [])):
        yield str(tool["function"].get("name", ""))


def is_said(turn: Message) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content"))


def any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
