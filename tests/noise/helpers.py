"""Simulated labels and margins, whose truth is known."""

import json

import numpy as np
import pyarrow as pa

from prefray import load_config
from prefray.data.pairset import PairSet
from prefray.noise.model import NoiseModel
from tests.helpers import make_pair

COUNT = 6400


def pairset(count=COUNT, **columns):
    """Distinct pairs with hard labels and replies of one length, unless `columns` say otherwise."""
    ids = np.arange(count, dtype=np.uint64)
    plain = {
        "row": ids.astype(np.int64),
        **{"prompt_key": ids, "chosen_key": 2 * ids, "rejected_key": 2 * ids + 1},
        **{name: np.ones(count, np.int32) for name in ("chosen_length", "rejected_length")},
        **{name: np.ones(count) for name in ("label", "weight")},
        "annotator": pa.nulls(count, pa.string()),
        "text": [json.dumps({"prompt": "p", "chosen": "c", "rejected": "r"})] * count,
    }
    keys = {k: np.array(v, np.uint64) for k, v in columns.items() if k.endswith("_key")}
    return PairSet(pa.table(plain | columns | keys), np.arange(count))


def simulated(rate, seed=0, count=COUNT, skill=5):
    """A model's margins on Bradley-Terry labels, and which of these were then flipped."""
    rng = np.random.default_rng(seed)
    gaps = rng.normal(0, skill, count)
    right = rng.random(count) < 1 / (1 + np.exp(-gaps))
    flipped = rng.random(count) < rate
    return np.where(right != flipped, gaps, -gaps).astype(np.float32), flipped


def noise_model(pairs, *overrides):
    return NoiseModel(load_config({"output": "o", "model": {"name": "m"}}, overrides), pairs)


def feed(noise, margins, start=0):
    """Batches of 32, in order. Returns each one's line."""
    places = np.arange(start, start + len(margins))
    pair = make_pair([4], [5], [6])
    return [
        noise.observe(places[i : i + 32], [pair] * len(margins[i : i + 32]), margins[i : i + 32])
        for i in range(0, len(margins), 32)
    ]


def observed(margins, *overrides, **columns):
    noise = noise_model(pairset(len(margins), **columns), *overrides)
    feed(noise, margins)
    return noise
