"""The learning rate of each update."""

import math

from prefray.config import TrainConfig


def learning_rate(config: TrainConfig, done: int, steps: int) -> float:
    """transformers' schedules, except that a run of one update has no warm-up to waste it on."""
    assert config.learning_rate
    warmup = min(math.ceil(config.warmup * steps), steps - 1)
    if done < warmup:
        return config.learning_rate * done / warmup
    progress = (done - warmup) / (steps - warmup)
    shapes = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return config.learning_rate * shapes[config.schedule]
