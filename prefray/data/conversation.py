"""Write one conversation as the model would meet it, and find the assistant's turns in the text."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from prefray.data.messages import REASONING, Message, make_message
from prefray.data.preference import Unusable, common
from prefray.data.shown import THINKING_TAG, prints_python, shows, without_reasoning
from prefray.data.styles import MessageStyle
from prefray.data.template import ChatTemplate

type Span = tuple[int, int]

LEFT_OUT = "the chat template leaves out tools, reasoning or text"
REWRITTEN = "the chat template rewrites earlier turns"
OPENS_THINKING = re.compile(r"<think>\s*\Z")
EMPTY_THINKING = re.compile(r"\A\s*(<think>)?\s*</think>\s*")
SAMPLE_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
CUT_TAG = re.compile(r"<[^<>\s]*\Z")


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt and a reply that ends with an assistant's turn, under a chat template."""

    template: ChatTemplate
    style: MessageStyle
    options: dict[str, Any]
    prompt: list[Message]
    reply: list[Message]

    def render(self, turns: list[Message], opened: bool) -> str:
        messages = list(map(self.style.message, turns))
        return self.template(messages, self.style.options(self.options), opened)

    def upto(self, index: int, opened: bool) -> str:
        return self.render(self.prompt + self.reply[:index], opened)

    def finished(self) -> str:
        return self.upto(len(self.reply), opened=False)

    def generated(self) -> str:
        """What the model is given before its last turn, and then what it writes.

        Some templates drop the system message or the reasoning once that turn is finished.
        """
        context, last = self.upto(-1, opened=True), self.reply[-1]
        opening, written = self.alone(last)
        if shows(written, [last]):
            return context.removesuffix(opening) + written
        if "think>" in self.template.source:
            return self.with_thinking_tags(context, last)
        return context.removesuffix(opening) + self.thought_before_call(last) + written

    def thought_before_call(self, turn: Message) -> str:
        """The turn's reasoning, for a template that keeps it only where a call follows."""
        call = make_message("assistant", "") | {"tool_calls": [SAMPLE_CALL]}
        if not turn.get(REASONING):
            raise Unusable(LEFT_OUT)
        bare, reasoned = (self.alone(t)[1] for t in (call, call | {REASONING: turn[REASONING]}))
        if not reasoned.endswith(bare):
            raise Unusable(LEFT_OUT)
        return reasoned.removesuffix(bare)

    def with_thinking_tags(self, context: str, last: Message) -> str:
        if context.rstrip().endswith("</think>"):
            raise Unusable(LEFT_OUT)
        answer = without_reasoning(last)
        answer["content"] = answer["content"].lstrip()
        thought = last["content"].removesuffix(answer["content"])
        if not thought.strip():
            thought = f"{last.get(REASONING, '').strip()}\n</think>\n\n"
        if not OPENS_THINKING.search(context):
            tag = THINKING_TAG.match(thought)
            context += tag[0].lstrip() if tag else "<think>\n"
        written = EMPTY_THINKING.sub("", self.alone(answer)[1])
        return context + THINKING_TAG.sub("", thought) + written

    def alone(self, turn: Message) -> tuple[str, str]:
        """What only generation opens a turn with, and the turn's own text."""
        short = replace(self, prompt=[make_message("user", "?")], reply=[turn])
        opened, text = short.upto(0, opened=True), short.finished()
        start = short.start(text, 0, opened)
        return opened[start:], text[start:]

    def spans(self, text: str, prompt: str) -> list[Span]:
        """Of the reply's assistant's turns, once every message is found in its own place."""
        spoken = [index for index, turn in enumerate(self.reply) if turn["role"] == "assistant"]
        starts = [
            self.start(text, index, self.upto(index, opened=True) if index else prompt)
            for index in spoken
        ]
        limits = zip(spoken, itertools.pairwise(starts), strict=False)
        ends = [*(self.end(text, index, *span) for index, span in limits), len(text)]
        before, position = list(map(without_reasoning, self.prompt)), 0
        for previous, index, start, end in zip([-1, *spoken], spoken, starts, ends, strict=False):
            before += self.reply[previous + 1 : index]
            require_shown(text[position:start], before)
            require_shown(text[start:end], [self.reply[index]])
            before, position = [], end
        return list(zip(starts, ends, strict=True))

    def start(self, text: str, index: int, opened: str) -> int:
        """A template may open a turn with more than it puts before a finished one."""
        if text.startswith(opened):
            return len(opened)
        history = common(opened, self.upto(index, opened=False))
        if not text.startswith(history):
            raise Unusable(REWRITTEN)
        opening = common(opened, text)[len(history) :]
        return len(history) + len(CUT_TAG.sub("", opening))

    def end(self, text: str, index: int, start: int, limit: int) -> int:
        """Where a turn that is not the last one ends, which is before the next speaker's words."""
        following = self.reply[index + 1]
        if following["role"] != "assistant":
            changed = [*self.reply[: index + 1], following | {"content": "\0"}]
            limit = min(limit, len(common(text, self.render(self.prompt + changed, opened=True))))
        closed = self.upto(index + 1, opened=False)
        if text.startswith(closed) and start <= len(closed) <= limit:
            return len(closed)
        for marker in filter(None, [self.template.turn_end, self.template.earlier_turn_end]):
            if (place := text.find(marker, start, limit)) >= 0:
                return place + len(marker)
        raise Unusable(REWRITTEN)


def require_shown(text: str, turns: list[Message]) -> None:
    if not shows(text, turns) or prints_python(text, turns):
        raise Unusable(LEFT_OUT)
