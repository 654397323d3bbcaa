"""A reward model's accuracy under each loss, on clean labels and with 30% of them flipped.

    python -m benchmarks.noise_reward DATA WORK [TASK ...]

The arguments and the tasks are those of noise.py.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import prefray
from benchmarks.noise import EPOCHS, SEEDS, Bench, warm_actors, with_flips
from benchmarks.noise_tables import table, with_interval

LOSSES = ("dpo", "auto", "cdpo")


def accuracy(bench, loss, noise, seed, rate):
    clean, test = bench.pairs(seed)
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "output": folder,
            "cache_dir": bench.work / "cache",
            "seed": seed,
            "model": bench.model(seed) | {"head": "reward"},
            "loss": {"type": loss},
            "train": {"epochs": EPOCHS, "learning_rate": rate},
            "eval": {"every": 10**6},
            "checkpoint": {"every": None},
        }
        rows, _ = with_flips(clean, noise, seed)
        return 100 * prefray.train(config, train_data=rows, eval_data=test)[0]["eval"]["accuracy"]


def rows(bench, rate):
    for noise in (0.0, 0.3):
        plain, *others = (
            np.array([accuracy(bench, loss, noise, seed, rate) for seed in SEEDS])
            for loss in LOSSES
        )
        leads = (with_interval(other - plain) for other in others)
        yield [bench.name, f"{noise:.0%}", f"{plain.mean():.1f}", *leads]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", default=["sentiment", "topics"])
    parser.add_argument("--rate", type=float, default=4e-3, help="the learning rate")
    asked = parser.parse_args()
    benches = (Bench(name, asked.data, asked.work.absolute()) for name in asked.tasks)
    with prefray.connected(), warm_actors():
        found = [row for bench in benches for row in rows(bench, asked.rate)]
    table("Task, Flipped, Plain, Lead of `auto`, Lead of `cdpo`", found)


if __name__ == "__main__":
    main()
