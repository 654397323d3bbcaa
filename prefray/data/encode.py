"""Text to token ids, in batches, for groups of texts that all start with one prompt."""

import itertools
import re

import numpy as np
from transformers import PreTrainedTokenizerBase

from prefray.data.groups import Ids, shared_length
from prefray.data.render import BREAK

LAST_WORD_GAP = re.compile(r".*[a-z]( )[a-zA-Z]", re.DOTALL)
CACHED_WORDS = 200_000  # The default of 10,000 is full after a few dozen rows.
TAIL_CHARS = 40
SETTLING_TOKENS = 2
"""A tokenizer may treat the start of a text in its own way."""


class Encoder:
    """Gives each text the ids that it would get alone, but tokenises a long prompt only once.

    What follows a prompt can change only its last tokens. So each text is tokenised from a gap
    between words near the prompt's end, and joined to the prompt's ids where the two agree.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
            if resize := getattr(self.backend.model, "_resize_cache", None):
                resize(CACHED_WORDS)

    def __reduce__(self) -> tuple[type, tuple[PreTrainedTokenizerBase]]:
        """A pickled tokenizer forgets the size of its cache."""
        return Encoder, (self.tokenizer,)

    def groups(self, groups: list[list[str]]) -> list[list[Ids]]:
        """The first text of each group is the prompt."""
        asked = [with_tails(texts) for texts in groups]
        encoded = iter(self.texts(list(itertools.chain.from_iterable(asked))))
        results = []
        for texts, parts in zip(groups, asked, strict=True):
            ids = list(itertools.islice(encoded, len(parts)))
            results.append(ids if parts is texts else joined(*ids) or self.texts(texts))
        return results

    def texts(self, texts: list[str]) -> list[Ids]:
        pieces = [text.split(BREAK) for text in texts]
        flat = list(itertools.chain.from_iterable(pieces))
        if self.backend:  # transformers' own call also works out offsets, which are not needed.
            encoded = (
                e.ids for e in self.backend.encode_batch_fast(flat, add_special_tokens=False)
            )
        else:
            encoded = (self.tokenizer.encode(text, add_special_tokens=False) for text in flat)
        arrays = (np.array(ids, np.int32) for ids in encoded)
        if len(flat) == len(texts):
            return list(arrays)
        return [np.concatenate(list(itertools.islice(arrays, len(parts)))) for parts in pieces]


def with_tails(texts: list[str]) -> list[str]:
    """The prompt, then every text from the gap on; or `texts` itself, if that saves nothing."""
    prompt = texts[0]
    gap = LAST_WORD_GAP.match(prompt, 2 * TAIL_CHARS, len(prompt) - TAIL_CHARS)
    if not gap or not all(text.startswith(prompt[: gap.end()]) for text in texts):
        return texts
    return [prompt, *(text[gap.start(1) :] for text in texts)]


def joined(prompt: Ids, tail: Ids, *others: Ids) -> list[Ids] | None:
    """None unless some tokens of the tail are the same in the prompt and in every other text."""
    settled = tail[SETTLING_TOKENS:]
    head = prompt[: len(prompt) - len(settled)]
    agreed = min((shared_length(tail, other) for other in others), default=len(tail))
    if agreed < 2 * SETTLING_TOKENS or not np.array_equal(prompt[len(head) :], settled):
        return None
    return [prompt, *(np.concatenate([head, other[SETTLING_TOKENS:]]) for other in others)]
