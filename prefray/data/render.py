"""From a group's messages to the text that the model reads, and which parts of it are scored."""

import datetime
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from prefray.data.conversation import LEFT_OUT, Conversation, Span, require_shown
from prefray.data.messages import REASONING, Arguments, Message
from prefray.data.preference import TextGroup, Unusable
from prefray.data.shown import calls_in, names, probe, shows, without_reasoning
from prefray.data.styles import MessageStyle, has_reasoning, styles
from prefray.data.template import ChatTemplate, any_of
from prefray.errors import PrefrayError

BREAK = "\ud800"
"""Put inside a special token that a message merely quotes. No valid text holds this character."""
REMEMBERED_PROBES = 1024
WAYS = (Conversation.finished, Conversation.generated)

type Way = Callable[[Conversation], str]


@dataclass(frozen=True, slots=True)
class Rendering:
    """The prompt with one reply."""

    text: str
    unscored: list[Span]
    """Where a user or a tool speaks inside the reply, and the turns of weight 0."""


@dataclass(frozen=True, slots=True)
class Rendered:
    """A group as text."""

    prompt: str
    replies: list[Rendering]
    chat: bool
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Fit:
    """What a template does with conversations of one shape, in one style."""

    lists_tools: bool
    ways: list[list[Way]]
    """For each reply, the ways of writing it that show everything."""


class Renderer:
    """Writes groups and prompts as text, or says why the chat template cannot."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, date: datetime.date | None = None
    ) -> None:
        if tokenizer.eos_token is None:
            raise PrefrayError(
                "the tokenizer has no end-of-sequence token to end a reply with; set eos_token in"
                " the model's tokenizer_config.json"
            )
        self.eos: str = tokenizer.eos_token
        added = tokenizer.added_tokens_decoder.values()
        special = {self.eos, *(token.content for token in added if token.special)}
        self.special = any_of(special)
        self.initials = {token[0] for token in special}
        self.template = ChatTemplate(tokenizer, date)
        self.turn_end = self.template.turn_end
        self.fits: dict[str, Fit | str] = {}

    def __call__(self, group: TextGroup) -> Rendered:
        """The replies must be `trimmed`. With none, it gives the prompt, opened for a reply."""
        if not group.chat:
            prompt = "".join(turn["content"] for turn in group.prompt)
            return Rendered(prompt, [self.raw(prompt, reply) for reply in group.replies], False)
        turns, *replies = (list(map(self.quote_turn, t)) for t in (group.prompt, *group.replies))
        quoted = TextGroup(turns, replies, True, self.quote(group.template_options))
        return first_usable(partial(self.chat, quoted), styles(quoted))

    def trimmed(self, reply: list[Message], chat: bool) -> list[Message]:
        """Up to the assistant's last turn, and without an end marker of its own."""
        spoken = [index for index, turn in enumerate(reply) if turn["role"] == "assistant"]
        if not spoken:
            raise Unusable("empty reply")
        *earlier, last = reply[: spoken[-1] + 1]
        content = last["content"]
        for marker in (self.eos, self.turn_end if chat else None):
            if marker and content.rstrip().endswith(marker):
                content = content.rstrip().removesuffix(marker)
        reply = [*earlier, last | {"content": content}]
        if not any(is_said(reply[index]) for index in spoken):
            raise Unusable("empty reply")
        return reply

    def raw(self, text: str, reply: list[Message]) -> Rendering:
        spans = []
        for turn in reply:
            if turn["role"] == "assistant":
                spans.append((len(text), len(text) + len(turn["content"])))
            text += turn["content"]
        return Rendering(text + self.eos, [(a[1], b[0]) for a, b in itertools.pairwise(spans)])

    def chat(self, group: TextGroup, style: MessageStyle) -> Rendered:
        fit, remarks = self.fit(group, style), []
        is_usual = fit.lists_tools and style == MessageStyle()
        if len(group.replies) > 2 and not is_usual and len(set(map(features, group.replies))) > 1:
            raise Unusable(LEFT_OUT)  # What one reply needs must not apply to the others' pairs.
        start, prompt = self.opened(group, style)
        if not fit.lists_tools:
            turns = list(itertools.chain(group.prompt, *group.replies))
            if set(names(group.template_options["tools"])) - set(names(calls_in(turns))):
                raise Unusable(LEFT_OUT)
            remarks.append("tools called but not listed")
        if not shows(prompt, [turn for turn in group.prompt if turn["role"] == "assistant"]):
            remarks.append("earlier reasoning dropped")
        replies = [
            first_usable(partial(self.reply, replace(start, reply=reply), prompt), ways)
            for reply, ways in zip(group.replies, fit.ways, strict=True)
        ]
        return Rendered(prompt, replies, True, tuple(remarks))

    def opened(self, group: TextGroup, style: MessageStyle) -> tuple[Conversation, str]:
        options = group.template_options
        start = Conversation(self.template, style, options, group.prompt, [])
        prompt = start.upto(0, opened=True)
        require_shown(prompt, list(map(without_reasoning, group.prompt)))
        return start, prompt

    def fit(self, group: TextGroup, style: MessageStyle) -> Fit:
        """Rows of one shape share a probe, so most rows cost no further rendering."""
        sample = probe(group)
        key = repr((sample, style))
        if key not in self.fits:
            if len(self.fits) == REMEMBERED_PROBES:
                self.fits.clear()
            try:
                self.fits[key] = self.probed(sample, style)
            except Unusable as reason:
                self.fits[key] = str(reason)
        if isinstance(fit := self.fits[key], str):
            raise Unusable(fit)
        return fit

    def probed(self, sample: TextGroup, style: MessageStyle) -> Fit:
        start, prompt = self.opened(sample, style)
        if "{'type': 'text'" in prompt:  # It takes no parts, and prints them as Python does.
            raise Unusable(LEFT_OUT)

        def ways_from(reply: list[Message], way: Way) -> list[Way]:
            self.reply(replace(start, reply=reply), prompt, way)
            return list(WAYS[WAYS.index(way) :])

        ways = [first_usable(partial(ways_from, reply), WAYS) for reply in sample.replies]
        tools = names(sample.template_options.get("tools"))
        return Fit(all(name in prompt for name in tools), ways)

    def reply(self, conversation: Conversation, prompt: str, way: Way) -> Rendering:
        text = way(conversation)
        spans = conversation.spans(text, prompt)
        if not (self.turn_end or self.special.search(text, spans[-1][0])):
            text += self.eos
        elif self.turn_end not in (None, self.eos) and text.rstrip().endswith(self.eos):
            text = text.rstrip().removesuffix(self.eos)  # One end marker is enough.
        spans[-1] = spans[-1][0], len(text)
        spoken = [turn for turn in conversation.reply if turn["role"] == "assistant"]
        unscored = [(a[1], b[0]) for a, b in itertools.pairwise(spans)]
        unscored += [span for span, turn in zip(spans, spoken, strict=True) if "weight" in turn]
        return Rendering(text, unscored)

    def quote_turn(self, turn: Message) -> Message:
        """The tags around the assistant's own reasoning are no quotation."""
        quoted: Message = self.quote(turn)
        if turn["role"] == "assistant" and BREAK in quoted["content"]:
            for tag in ("<think>", "</think>"):
                quoted["content"] = quoted["content"].replace(self.quote(tag), tag)
        return quoted

    def quote(self, value: Any) -> Any:
        """Keep users' text as text: a special token written in a message must not end a turn."""
        if isinstance(value, str):
            if not any(map(value.__contains__, self.initials)):
                return value
            return self.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            items = {self.quote(key): self.quote(item) for key, item in value.items()}
            return Arguments(items, self.quote(value.text)) if type(value) is Arguments else items
        return [self.quote(item) for item in value] if isinstance(value, list) else value


def first_usable[T, R](attempt: Callable[[T], R], choices: Iterable[T]) -> R:
    """If no choice is usable, the first one's reason is given."""
    reasons = []
    for choice in choices:
        try:
            return attempt(choice)
        except Unusable as reason:
            reasons.append(str(reason))
    raise Unusable(reasons[0])


def features(reply: list[Message]) -> tuple[bool, frozenset[str]]:
    """What in a reply can change how its prompt is written: reasoning, and the tools it calls."""
    return has_reasoning(reply), frozenset(names(calls_in(reply)))


def is_said(turn: Message) -> bool:
    calls = turn.get("tool_calls") or turn.get("function_calls")
    return bool(turn["content"].strip() or calls or turn.get(REASONING))
