"""Tasks in English whose true labels are known, for noise_pretrained.py.

A task is a pool of prompts with two replies each, the better one first, and how much better it is.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.noise_tasks import snippets

KINDS = {
    "animals": "dog cat horse cow lion tiger bear wolf fox rabbit mouse sheep goat pig deer monkey",
    "colors": "red blue green yellow purple pink brown black white gray violet gold silver teal",
    "fruits": "apple banana grape mango peach pear cherry lemon plum melon berry lime fig coconut",
    "countries": "France Spain Italy China Japan India Brazil Canada Egypt Kenya Peru Chile Norway",
    "sports": "soccer tennis golf hockey rugby cricket baseball boxing swimming skiing cycling",
    "tools": "hammer saw drill wrench knife axe shovel rake ladder screw nail brush clamp file",
}
WORDS = [words.split() for words in KINDS.values()]
POOL = 3600


class Item(NamedTuple):
    prompt: str
    better: str
    worse: str
    gap: float = 1.0


def sentiment(data: Path) -> list[Item]:
    """A positive snippet of a film review, against a negative one."""
    good, bad = ([f" {line.strip()}" for line in side] for side in snippets(data))
    return [Item("Review:", *pair) for pair in zip(good, bad, strict=True)]


def word_order(data: Path) -> list[Item]:
    """The first words of a snippet, against the same with two neighbours exchanged."""
    rng, items = np.random.default_rng(0), []
    lines = [line.split()[:7] for side in snippets(data) for line in side]
    for index in rng.permutation(len(lines)):
        words = lines[index]
        if len(set(words)) == 7 and len(items) < POOL:
            at = rng.integers(6)
            swapped = [*words[:at], words[at + 1], words[at], *words[at + 2 :]]
            items.append(Item("Review:", *(f" {' '.join(w)}" for w in (words, swapped))))
    return items


def lists(prompts: list[str]) -> list[Item]:
    """Each prompt stands for a kind of word, and the better list of four has more of that kind."""
    rng, items = np.random.default_rng(0), []
    while len(items) < POOL:
        asked = rng.integers(len(prompts))
        kinds = rng.integers(len(prompts), size=(2, 4))
        kinds[rng.random((2, 4)) < rng.random((2, 1)) * 0.7] = asked
        kinds = kinds[np.argsort(-(kinds == asked).sum(1))]
        more, fewer = (kinds == asked).sum(1).tolist()
        if more > fewer:
            replies = ("".join(f" {rng.choice(WORDS[kind])}" for kind in own) for own in kinds)
            items.append(Item(prompts[asked], *replies, gap=more - fewer))
    return items


def topic(_: Path) -> list[Item]:
    return lists([f"Name some {kind}:" for kind in KINDS])


def code(_: Path) -> list[Item]:
    """The prompt names the kind in a code, which a frozen model cannot know."""
    return lists([f"List {letter}:" for letter in "ABC"])


TASKS = {"sentiment": sentiment, "word order": word_order, "topic": topic, "code": code}
