"""From the preferences of rows to token ids that fit the length limit, in batches."""

import bisect
import datetime
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from prefray.data.encode import Encoder
from prefray.data.groups import Ids, Reply, shared_length
from prefray.data.messages import Message
from prefray.data.pieces import EncodedGroup, Piece, Tokenised
from prefray.data.preference import Preference, TextGroup, Unusable
from prefray.data.render import Rendered, Renderer
from prefray.data.shown import calls_in


class TextPair(NamedTuple):
    """Two of a group's replies, or a single one, by their places in it."""

    group: TextGroup
    sides: tuple[int, ...]
    remarks: tuple[str, ...] = ()

    def alone(self) -> "TextPair":
        replies = [self.group.replies[side] for side in self.sides]
        return TextPair(replace(self.group, replies=replies), (*range(len(replies)),), self.remarks)


class Tokeniser:
    """Turns preferences into token ids that fit the length limit."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, date: datetime.date | None = None
    ) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.render, self.encode = Renderer(tokenizer, date), Encoder(tokenizer)
        # What the tokenizer puts before plain text: usually BOS, or nothing.
        with_special, bare = (
            tokenizer.encode("a", add_special_tokens=add) for add in (True, False)
        )
        self.lead = np.array(with_special[: with_special.index(bare[0]) if bare else 0], np.int32)
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.empty_context = np.array([first], np.int32)

    def __call__(
        self, rows: Sequence[Sequence[Preference | Unusable]]
    ) -> list[list[Tokenised | Unusable]]:
        """Each reply of a row is rendered and tokenised once, however many pairs use it."""
        pairs = [pair for row in rows for pair in self.grouped(row)]
        tokenised = self.whole(pairs, prompt_cut=False)
        shorter = self.with_fewer_turns(pairs, tokenised)
        for index, again in zip(shorter, self.whole([*shorter.values()], True), strict=True):
            if isinstance(again, Tokenised):
                tokenised[index] = again
        fitted = (t.within(self.max_length) if isinstance(t, Tokenised) else t for t in tokenised)
        return [list(itertools.islice(fitted, len(row))) for row in rows]

    def grouped(self, row: Sequence[Preference | Unusable]) -> Iterator[TextPair | Unusable]:
        """A row's preferences as pairs within groups, which hold each distinct reply once."""
        groups: dict[tuple[str, bool], TextGroup] = {}
        places: dict[tuple[TextGroup, str], int] = {}

        def place(group: TextGroup, reply: list[Message]) -> int:
            if (key := (group, identity(reply))) not in places:
                group.replies.append(self.render.trimmed(reply, group.chat))
                places[key] = len(group.replies) - 1
            return places[key]

        for found in row:
            if isinstance(found, Unusable):
                yield found
                continue
            if (key := (identity(found.prompt), found.chat)) not in groups:
                groups[key] = TextGroup(found.prompt, [], found.chat, found.template_options)
            replies = [found.chosen] if found.is_single else [found.chosen, found.rejected]
            try:
                sides = tuple(place(groups[key], reply) for reply in replies)
            except Unusable as reason:
                yield reason
                continue
            dropped = any(reply[-1]["role"] != "assistant" for reply in replies)
            yield TextPair(groups[key], sides, ("turns after the reply dropped",) * dropped)

    def whole(
        self, pairs: Sequence[TextPair | Unusable], prompt_cut: bool
    ) -> list[Tokenised | Unusable]:
        """Before the replies are cut to length."""
        rendered = cache(self.rendered)

        def renderable(pair: TextPair) -> TextPair | Unusable:
            """A reply that the template cannot write must not cost the pairs of the others."""
            if isinstance(rendered(pair.group), Unusable) and len(pair.group.replies) > 2:
                pair = pair.alone()
            return failure if isinstance(failure := rendered(pair.group), Unusable) else pair

        pairs = [renderable(pair) if isinstance(pair, TextPair) else pair for pair in pairs]
        found = {pair.group: rendered(pair.group) for pair in pairs if isinstance(pair, TextPair)}
        texts = {group: text for group, text in found.items() if isinstance(text, Rendered)}
        ids = self.encode.groups([list(texts_of(text)) for text in texts.values()])
        encoded = {
            group: self.encoded(text, iter(own), prompt_cut)
            for (group, text), own in zip(texts.items(), ids, strict=True)
        }

        def cut_out(pair: TextPair) -> Tokenised | Unusable:
            tokens = encoded[pair.group].pair(*pair.sides)
            if pair.remarks and isinstance(tokens, Tokenised):
                return tokens._replace(remarks=tokens.remarks + pair.remarks)
            return tokens

        return [cut_out(pair) if isinstance(pair, TextPair) else pair for pair in pairs]

    def rendered(self, group: TextGroup) -> Rendered | Unusable:
        try:
            return self.render(group)
        except Unusable as reason:
            return reason

    def encoded(self, rendered: Rendered, ids: Iterator[Ids], prompt_cut: bool) -> EncodedGroup:
        prompt, wholes = next(ids), []
        for rendering in rendered.replies:
            whole = next(ids)
            scored = np.ones(len(whole), bool)
            for _ in rendering.unscored:
                scored[shared_length(next(ids), whole) : shared_length(next(ids), whole)] = False
            wholes.append(Reply(whole, scored))

        def as_context(start: Ids) -> Piece:
            context = start if rendered.chat else self.led(start)
            return Piece.of_prompt(context if len(context) else self.empty_context, prompt_cut)

        return EncodedGroup(prompt, wholes, as_context, rendered.remarks)

    def with_fewer_turns(
        self, pairs: Sequence[TextPair | Unusable], tokenised: Sequence[Tokenised | Unusable]
    ) -> dict[int, TextPair]:
        """By index, the pairs whose prompts drop their oldest turns to make room for replies."""
        latest = cache(self.latest_turns)
        groups: dict[tuple[TextGroup, int], TextGroup] = {}
        shorter = {}
        for index, (pair, tokens) in enumerate(zip(pairs, tokenised, strict=True)):
            if not (isinstance(pair, TextPair) and isinstance(tokens, Tokenised)):
                continue
            allowed = self.max_length - min(tokens.longest, self.max_length // 2)
            if len(tokens.prompt.ids) <= allowed:
                continue
            if (turns := latest(pair.group, allowed)) is not pair.group.prompt:
                new = replace(pair.group, prompt=turns)
                shorter[index] = pair._replace(
                    group=groups.setdefault((pair.group, len(turns)), new)
                )
        return shorter

    def latest_turns(self, group: TextGroup, allowed: int) -> list[Message]:
        """Of a prompt that is too long: the system message, and the latest exchanges that fit.

        The last exchange always stays.
        """
        turns = group.prompt
        system = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"][1:]
        if not starts:
            return turns

        def fits(start: int) -> bool:
            return len(self.prompt_ids(group, system + turns[start:])) <= allowed

        try:
            start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
        except Unusable:
            return turns
        return system + turns[start:]

    def prompt_ids(self, group: TextGroup, turns: list[Message]) -> Ids:
        ids = self.encode.texts([self.render(replace(group, prompt=turns, replies=[])).prompt])[0]
        return ids if group.chat else self.led(ids)

    def led(self, ids: Ids) -> Ids:
        has_lead = shared_length(self.lead, ids) == len(self.lead)
        return ids if has_lead else np.concatenate([self.lead, ids])


def identity(turns: list[Message]) -> str:
    """Unlike `==`, it tells apart arguments of 1 and 1.0, or in JSON that is spaced otherwise."""
    arguments = (call["function"].get("arguments") for call in calls_in(turns))
    return repr([turns, *(getattr(each, "text", None) for each in arguments)])


def texts_of(rendered: Rendered) -> Iterator[str]:
    """What `Tokeniser.encoded` needs tokenised, in the order that it takes them."""
    yield rendered.prompt
    for rendering in rendered.replies:
        yield rendering.text
        yield from (rendering.text[:edge] for span in rendering.unscored for edge in span)
