"""Simulated labels and margins, whose truth is known."""

import json

import numpy as np
import pyarrow as pa

from prefray import load_config
from prefray.data.pairs import batch_of
from prefray.data.pairset import PairSet
from prefray.data.table import SCHEMA, SIDES, TokenTable
from prefray.noise.model import NoiseModel
from prefray.rundir.checkpoints import ARRAY, without_arrays
from tests.helpers import make_pair

COUNT = 6400
TEXTS = [json.dumps([text, {}]) for text in "pcr"]


def pairset(count=COUNT, **columns):
    """Distinct pairs with hard labels and replies of one length, unless `columns` say otherwise."""
    ids = np.arange(count)
    plain = {
        **{"row": ids, "prompt_key": ids, "chosen_key": 2 * ids, "rejected_key": 2 * ids + 1},
        **{f"{side}_length": [1] * count for side in SIDES},
        **{"label": [1] * count, "weight": [1] * count, "annotator": [None] * count},
    }
    given = {k: pa.array(values).to_pylist() for k, values in (plain | columns).items()}

    def line(facts):
        parts = [
            {"key": facts[f"{side}_key"], "length": facts[f"{side}_length"], "text": text}
            for side, text in zip(SIDES, TEXTS, strict=True)
        ]
        pair = {"prompt": 0, "chosen": 1, "rejected": 2, "label": facts["label"]}
        return facts | {"parts": parts, "pairs": [pair]}

    lines = [
        line(dict(zip(given, facts, strict=True))) for facts in zip(*given.values(), strict=True)
    ]
    return PairSet(TokenTable(pa.Table.from_pylist(lines, SCHEMA)), ids)


def simulated(rate, seed=0, count=COUNT, skill=5):
    """A model's margins on Bradley-Terry labels, and which of these were then flipped."""
    rng = np.random.default_rng(seed)
    gaps = rng.normal(0, skill, count)
    right = rng.random(count) < 1 / (1 + np.exp(-gaps))
    flipped = rng.random(count) < rate
    return np.where(right != flipped, gaps, -gaps).astype(np.float32), flipped


def settings(*overrides):
    return load_config({"output": "o", "model": {"name": "m"}}, overrides)


def noise_model(pairs, *overrides):
    config = settings(*overrides)
    return NoiseModel(config.loss, config.noise, config.train.batch_size, pairs)


def feed(noise, margins, start=0):
    """Batches of 32, in order. Returns each one's line."""
    places = np.arange(start, start + len(margins))
    pair = make_pair([4], [5], [6])
    return [
        noise.observe(
            places[i : i + 32], batch_of([pair] * len(margins[i : i + 32])), margins[i : i + 32]
        )
        for i in range(0, len(margins), 32)
    ]


def observed(margins, *overrides, **columns):
    noise = noise_model(pairset(len(margins), **columns), *overrides)
    feed(noise, margins)
    return noise


def advised(margins, *overrides, **columns):
    """A noise model whose second opinion has these margins, before any training."""
    noise = noise_model(pairset(len(margins), **columns), *overrides)
    scaled = margins / np.sqrt(np.mean(np.square(margins, dtype=float)))
    noise.opinion.load_state_dict({"scaled": scaled, "is_formed": True})
    return noise


def linear(rate, count=2000, width=16, seed=0):
    """Features of pairs whose winner a linear rule decides, and which labels were then flipped."""
    rng = np.random.default_rng(seed)
    features, flipped = rng.normal(size=(count, width)), rng.random(count) < rate
    signs = np.sign(features.sum(1)) * np.where(flipped, -1, 1)
    return (features * signs[:, None]).astype(np.float32), flipped


def through_a_checkpoint(state):
    arrays = {}
    text = json.dumps(without_arrays(state, arrays))
    return json.loads(text, object_hook=lambda item: arrays[item[ARRAY]] if ARRAY in item else item)
