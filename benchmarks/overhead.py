"""What Ray and the driver add to each update: from the last rank's end to the last's start.

python -m benchmarks.overhead                      a tiny model, on 1, 2, 4 and 8 ranks
python -m benchmarks.overhead --data FILE --model MODEL --ranks 1 --batch 8 --updates 8
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import prefray
from prefray.cluster.actor import gather
from prefray.driver.trainers import Trainers
from prefray.roles.trainer import Trainer
from tests.helpers import save_model, text_rows, write_jsonl


def timed_step(trainer, *arguments):
    started = time.monotonic()  # One clock for all the processes of a machine.
    return started, Trainer.step(trainer, *arguments), time.monotonic()


def measure(options, ranks, folder):
    starts, ends = [], []

    def step(trainers, *arguments):
        began, updates, ended = zip(*gather(trainers.ask(timed_step, *arguments)), strict=True)
        starts.append(max(began))
        ends.append(max(ended))
        trainers.updates += 1
        return updates[0]

    config = {
        "output": tempfile.mkdtemp(dir=folder),
        "cache_dir": folder / "cache",
        "model": {"name": options.model},
        "data": {"train": options.data},
        "train": {"batch_size": options.batch, "max_steps": options.updates},
        "trainer": {"workers": ranks},
    }
    with patch.object(Trainers, "step", step):
        prefray.train(config)
    return np.median(np.subtract(starts[1:], ends[:-1])), np.median(np.subtract(ends, starts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--model")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--updates", type=int, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, prefray.connected():
        folder, rows = Path(name), text_rows(options.batch * options.updates)
        options.model = options.model or save_model(folder / "model")
        options.data = options.data or write_jsonl(folder / "pairs.jsonl", rows)
        measure(options, 1, folder)  # Fills the cache: the reference's own work is no overhead.
        for ranks in options.ranks:
            outside, inside = measure(options, ranks, folder)
            print(
                f"{ranks} ranks: {1000 * outside:.1f} ms an update outside the trainer,"
                f" {1000 * inside:.0f} ms in it ({outside / inside:.2%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
