"""Tasks whose true labels are known, and tiny models for them, for noise.py."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

Rows = list[dict[str, str]]
HELD_OUT_SNIPPETS = 700
SMOL_PAIRS, SMOL_HELD_OUT = 512, 256


def row(prompt: Iterable[object], chosen: Iterable[object], rejected: Iterable[object]) -> dict:
    parts = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return {name: "".join(f" {word}" for word in words) for name, words in parts.items()}


@cache
def snippets(data: Path) -> list[list[str]]:
    """The positive ones, then the negative ones."""
    files = (data / f"rt-polarity.{kind}" for kind in ("pos", "neg"))
    return [file.read_text("latin1").strip().split("\n") for file in files]


@cache
def telling_words(data: Path) -> list[list[list[str]]]:
    """Each snippet's first six words among the 510 that say most about polarity.

    They are chosen on the whole corpus, which stands in for what pretraining gives a real model.
    """
    sides = [[re.findall(r"[a-z']+", line) for line in side] for side in snippets(data)]
    good, bad = (Counter(word for line in side for word in set(line)) for side in sides)

    def telling(word: str) -> float:
        return abs(good[word] - bad[word]) / math.sqrt(good[word] + bad[word] + 4)

    kept = set(sorted(sorted(good + bad), key=telling)[-510:])
    cut = ([[word for word in line if word in kept][:6] for line in side] for side in sides)
    return [[line for line in side if len(line) > 1] for side in cut]


def sentiment(rng: np.random.Generator, data: Path) -> tuple[Rows, Rows]:
    """Two positive snippets against two negative ones, which a tiny model gets 90% right."""
    good, bad = ([side[i] for i in rng.permutation(len(side))] for side in telling_words(data))

    def paired(part: range, gap: int) -> Rows:
        def reply(side: list[list[str]], place: int) -> list[str]:
            return side[part[place % len(part)]] + side[part[(place + gap) % len(part)]]

        return [row(["Review:"], reply(good, i), reply(bad, i + gap)) for i in range(len(part))]

    held_out = range(HELD_OUT_SNIPPETS)
    train = paired(range(HELD_OUT_SNIPPETS, min(len(good), len(bad))), 1)
    return train, [pair for gap in (1, 2, 3) for pair in paired(held_out, gap)]


def whole_snippets(rng: np.random.Generator, data: Path) -> tuple[Rows, Rows]:
    """The shortest snippets as they were written, a positive one against a negative one."""
    short = ([line.split() for line in side] for side in snippets(data))
    good, bad = (sorted(side, key=len)[: SMOL_PAIRS + SMOL_HELD_OUT] for side in short)
    places = zip(rng.permutation(len(good)), rng.permutation(len(bad)), strict=True)
    rows = [row([], good[i], bad[j]) for i, j in places]
    rows = [pair | {"prompt": "Review:"} for pair in rows]
    return rows[:SMOL_PAIRS], rows[SMOL_PAIRS:]


def topics(rng: np.random.Generator, _: Path) -> tuple[Rows, Rows]:
    """A word's worth depends on the prompt's topic, which the model is slow to learn."""
    worth = rng.normal(size=(3, 24)) + 0.7 * rng.normal(size=24)
    rows = []
    while len(rows) < 6144 + 2000:
        topic, replies = rng.integers(3), rng.integers(24, size=(2, 5))
        first, second = worth[topic, replies].sum(1)
        if abs(first - second) > 0.5:
            rows.append(row(["On", f"topic{topic}"], *replies[:: 1 if first > second else -1]))
    return rows[:6144], rows[6144:]


def grammar(rng: np.random.Generator, _: Path) -> tuple[Rows, Rows]:
    """Each word allows six others after it, and the better reply breaks fewer of these rules."""
    allowed = np.array([rng.permutation(48)[:6] for _ in range(48)])

    def reply(word: int) -> tuple[int, list[int]]:
        words, broken, care = [], 0, rng.random()
        for _ in range(8):
            choices = allowed[word]
            word = rng.choice(choices) if rng.random() < care else rng.integers(48)
            words, broken = [*words, word], broken + (word not in choices)
        return broken, words

    rows = []
    while len(rows) < 4096 + 2000:
        prompt = rng.integers(48, size=3)
        (fewer, better), (more, worse) = sorted([reply(prompt[-1]), reply(prompt[-1])])
        if fewer < more:
            rows.append(row(prompt, better, worse))
    return rows[:4096], rows[4096:]


@dataclass(frozen=True)
class Task:
    make: Callable[[np.random.Generator, Path], tuple[Rows, Rows]]
    width: int
    spread: float = 0.1
    """Of the initial weights."""
    learning_rate: float = 4e-3
    """The best of four for DPO on clean labels."""


TASKS = {
    "sentiment": Task(sentiment, 64, 0.06),
    "topics": Task(topics, 32, learning_rate=8e-3),
    "grammar": Task(grammar, 48),
}


def save_tiny_model(
    folder: Path, texts: Iterable[str], width: int, spread: float, seed: int
) -> None:
    """A Llama of one layer with random weights, and the 2,000 commonest words as its tokens."""
    splitter = pre_tokenizers.Whitespace()
    words = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text))
    tokens = ["</s>", "<unk>", *sorted(word for word, _ in words.most_common(2000))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = splitter
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    torch.manual_seed(seed)
    shape = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=spread,
        bos_token_id=0,
        eos_token_id=0,
    )
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
