"""The defaults that depend on the model and on the data. A run records them as it finds them."""

import numpy as np
import torch

from prefray.config import Config
from prefray.data.pairset import PairSet
from prefray.data.prepare import split_by_prompt
from prefray.model.load import skeleton
from prefray.model.source import ModelSource

USUAL_SIZE = 8e9
RATES = {"sft": 1e-5, "orpo": 5e-6, "reward": 5e-6}
USUAL_RATE = 1e-6
"""For all weights of a model of the usual size, under a loss that is not in `RATES`."""
LORA_FACTOR, HIGHEST_RATE = 10, 1e-3
LEAST_TO_SPARE, SHARE, LEAST_HELD_OUT, MOST_HELD_OUT = 400, 0.05, 40, 1000


def default_rate(config: Config, source: ModelSource) -> float:
    with torch.device("meta"):
        size = skeleton(source, "fp32").num_parameters()
    rate = RATES.get("reward" if config.is_reward else config.loss.type, USUAL_RATE)
    rate *= (USUAL_SIZE / size) ** 0.5 * (LORA_FACTOR if config.model.lora or source.adapter else 1)
    return float(f"{min(rate, HIGHEST_RATE):.0e}")


def default_share(config: Config, pairs: PairSet) -> float | None:
    """None where the run is too small to spare any, or a few prompts have most of the data."""
    train = config.train
    used = min(len(pairs), train.batch_size * (train.max_steps or len(pairs)))
    if used < LEAST_TO_SPARE:
        return None
    count = np.clip(SHARE * used, LEAST_HELD_OUT, MOST_HELD_OUT)
    share = float(f"{count / len(pairs):.3g}")
    held_out = split_by_prompt(pairs, share, config.seed)[1]
    return share if count / 2 <= len(held_out) <= 2 * count else None
