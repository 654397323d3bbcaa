"""What Ray and the driver add to each update.

python -m benchmarks.overhead                              a tiny model, on 1, 2, 4 and 8 ranks
python -m benchmarks.overhead --data FILE --model MODEL --batch 2 --updates 24 --ranks
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import prefray
from benchmarks.speed import apart
from benchmarks.synthetic import save_llama, save_rows, short_rows
from prefray.backends.base import PolicySpec
from prefray.cluster.actor import ALLOCATOR, gather
from prefray.driver.trainer_group import TrainerGroup
from prefray.model.load import fastest_precision
from prefray.model.objective import PairObjective
from prefray.spec.run import prepare_run
from prefray.workers.trainer import TrainerWorker


def timed_step(trainer, *arguments):
    started = time.monotonic()  # One clock for all the processes of a machine.
    return started, TrainerWorker.step(trainer, *arguments), time.monotonic()


def config(options, folder, ranks=1):
    return prefray.load_config(
        {
            "output": tempfile.mkdtemp(dir=folder),
            "cache_dir": folder / "cache",
            "model": {"name": options.model},
            "data": {"train": options.data, "eval_share": None},
            "train": {"batch_size": options.batch, "max_steps": options.updates},
            "trainer": {"workers": ranks},
        }
    )


def between_updates(settings):
    """From the last rank's end of one update to the last rank's start of the next."""
    starts, ends = [], []

    def step(trainers, *arguments):
        began, updates, ended = zip(*gather(trainers.ask(timed_step, *arguments)), strict=True)
        starts.append(max(began))
        ends.append(max(ended))
        trainers.updates += 1
        return updates[0]

    with patch.object(TrainerGroup, "step", step):
        prefray.train(settings)
    return np.median(np.subtract(starts[1:], ends[:-1]))


def against_direct(settings):
    """Each update's seconds in a run, and in a trainer that is called directly. They alternate."""
    spec = prepare_run(settings)
    policy = PolicySpec.of(settings, spec.models.policy, fastest_precision(), spec.longest_sequence)
    trainer = TrainerWorker(policy, PairObjective(settings.loss))
    batches, times = iter([spec.train.batch(batch) for batch in spec.order]), []

    def step_directly(metrics):
        times.append(time.perf_counter())
        pairs = next(batches)
        # Real scores would take a pass, which would leave this side with compiled kernels.
        trainer.step(pairs, np.zeros((len(pairs), 2), np.float32), metrics["learning_rate"])
        times.append(time.perf_counter())

    prefray.train(settings, callbacks=[step_directly])
    return np.diff(times)[3::2], np.diff(times)[4::2]  # The first two warm up.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--model")
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2, 4, 8])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--updates", type=int, default=60)
    options = parser.parse_args()
    os.environ |= ALLOCATOR  # For the trainer that is called directly.
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), short_rows(options.batch * options.updates)
        options.model = options.model or save_llama(folder / "model")
        options.data = options.data or save_rows(folder, rows)
        prefray.train(config(options, folder))  # Fills the cache: the reference is no overhead.
        through_ray, direct = apart(against_direct, config(options, folder))
        low, median, high = np.percentile(through_ray / direct - 1, [25, 50, 75])
        print(
            f"An update takes {np.median(through_ray):.3f} s through Ray, {np.median(direct):.3f} s"
            f" directly: {median:+.1%}, with quartiles of {low:+.1%} and {high:+.1%}",
            flush=True,
        )
        for ranks in options.ranks:
            outside = between_updates(config(options, folder, ranks))
            print(f"{ranks} ranks: {1000 * outside:.1f} ms between updates", flush=True)


if __name__ == "__main__":
    main()
