"""From preferences to token ids that fit the length limit, in batches."""

import bisect
import datetime
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from prefray.data.encode import Encoder
from prefray.data.messages import Message
from prefray.data.pairs import Ids, Reply, shared_length
from prefray.data.preference import Preference, Unusable
from prefray.data.render import Rendered, Renderer


@dataclass(frozen=True, slots=True)
class Tokenised:
    """A pair as token ids, and what was cut from it."""

    prompt: Ids
    chosen: Reply
    rejected: Reply
    prompt_cut: bool = False
    reply_cut: bool = False
    remarks: tuple[str, ...] = ()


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

    def __call__(self, preferences: Sequence[Preference | Unusable]) -> list[Tokenised | Unusable]:
        results: list[Tokenised | Unusable] = []
        for preference, whole in zip(preferences, self.whole(preferences), strict=True):
            if isinstance(whole, Tokenised) and isinstance(preference, Preference):
                whole = self.fit(preference, whole)
            results.append(whole)
        return results

    def whole(self, preferences: Sequence[Preference | Unusable]) -> list[Tokenised | Unusable]:
        """Tokenise each prompt together with each reply, as the model would meet them."""
        rendered = [self.rendered(preference) for preference in preferences]
        usable = [item for item in rendered if isinstance(item, Rendered)]
        ids = iter(self.encode.groups([list(texts_of(item)) for item in usable]))
        return [
            self.split(item, iter(next(ids))) if isinstance(item, Rendered) else item
            for item in rendered
        ]

    def rendered(self, preference: Preference | Unusable) -> Rendered | Unusable:
        try:
            return preference if isinstance(preference, Unusable) else self.render(preference)
        except Unusable as reason:
            return reason

    def split(self, rendered: Rendered, ids: Iterator[Ids]) -> Tokenised | Unusable:
        """The context ends where either reply first changes a token, so both sides share it."""
        prompt, sides = next(ids), []
        for rendering in rendered.replies:
            whole = next(ids)
            scored = np.ones(len(whole), bool)
            for _ in rendering.unscored:
                scored[shared_length(next(ids), whole) : shared_length(next(ids), whole)] = False
            sides.append((whole, scored))
        end = min(shared_length(prompt, whole) for whole, _ in sides)
        context = prompt[:end] if rendered.chat else self.led(prompt[:end])
        chosen, rejected = (Reply(whole[end:], scored[end:]) for whole, scored in sides)
        if not (chosen.scored.any() and rejected.scored.any()):
            unscored = any(rendering.unscored for rendering in rendered.replies)
            return Unusable("no scored token" if unscored else "empty reply")
        if np.array_equal(chosen.ids, rejected.ids):
            return Unusable("identical replies")
        context = context if len(context) else self.empty_context
        return Tokenised(context, chosen, rejected, remarks=rendered.remarks)

    def fit(self, preference: Preference, pair: Tokenised) -> Tokenised | Unusable:
        """Drop the prompt's oldest turns until the replies have room, then cut their ends."""
        longest = max(len(pair.chosen.ids), len(pair.rejected.ids))
        if len(pair.prompt) + longest <= self.max_length:
            return pair
        allowed = self.max_length - min(longest, self.max_length // 2)
        if len(pair.prompt) > allowed and (shorter := self.with_fewer_turns(preference, allowed)):
            pair = shorter
        room = self.max_length - len(pair.prompt)
        if room < 1:
            return Unusable("prompt too long")
        chosen, rejected = (
            Reply(r.ids[:room], r.scored[:room]) for r in (pair.chosen, pair.rejected)
        )
        if np.array_equal(chosen.ids, rejected.ids):
            return Unusable("identical after cutting")
        if not (chosen.scored.any() and rejected.scored.any()):
            return Unusable("no scored token after cutting")
        return replace(pair, chosen=chosen, rejected=rejected, reply_cut=longest > room)

    def with_fewer_turns(self, preference: Preference, allowed: int) -> Tokenised | None:
        turns = self.latest_turns(preference, allowed)
        if turns is preference.prompt:
            return None
        pair = self.whole([replace(preference, prompt=turns)])[0]
        return replace(pair, prompt_cut=True) if isinstance(pair, Tokenised) else None

    def latest_turns(self, preference: Preference, allowed: int) -> list[Message]:
        """Of a prompt that is too long: the system message, and the latest exchanges that fit.

        The last exchange always stays.
        """
        turns = preference.prompt
        system = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"][1:]
        if not starts:
            return turns

        def fits(start: int) -> bool:
            return len(self.prompt_ids(preference, system + turns[start:])) <= allowed

        try:
            start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
        except Unusable:
            return turns
        return system + turns[start:]

    def prompt_ids(self, preference: Preference, turns: list[Message]) -> Ids:
        ids = self.encode.texts([self.render.prompt(preference, turns).prompt])[0]
        return ids if preference.chat else self.led(ids)

    def led(self, ids: Ids) -> Ids:
        has_lead = shared_length(self.lead, ids) == len(self.lead)
        return ids if has_lead else np.concatenate([self.lead, ids])


def texts_of(rendered: Rendered) -> Iterator[str]:
    """What `Tokeniser.split` needs tokenised, in the order that it takes them."""
    yield rendered.prompt
    for rendering in rendered.replies:
        yield rendering.text
        yield from (rendering.text[:edge] for span in rendering.unscored for edge in span)
