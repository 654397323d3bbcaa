"""What the second opinion and a checkpoint cost.

python -m benchmarks.costs DATA [--pairs 1000000]

DATA holds rt-polarity.pos and rt-polarity.neg.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import prefray
from benchmarks.memory import growth
from benchmarks.noise_tasks import whole_snippets
from benchmarks.speed import apart, prepare_environment
from prefray.driver import actors
from prefray.model.source import locate
from prefray.model.states import MOST_FEATURES
from prefray.noise.probe import held_out_margins
from prefray.rundir.checkpoints import Checkpoints
from prefray.spec.run import prepare_run
from prefray.workers.reference import ReferenceWorker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def reading(rows):
    """The reference's time for a batch with and without its states, by turns."""
    settings = {"output": "unused", "cache_dir": None, "model": {"name": MODEL}}
    groups = prepare_run(prefray.load_config(settings), rows).train.batch(range(32)).groups
    reference = ReferenceWorker(locate(MODEL), "fp32", 128)
    ways = reference.score, reference.read, lambda groups: reference.read(groups, scored=False)
    scoring, both, states = np.median([[seconds(way, groups) for way in ways] for _ in range(9)], 0)
    print(
        f"Of scoring's time: with states {both / scoring:.3f}, states alone {states / scoring:.2f}"
    )


def in_a_run(rows):
    spent, lines = {}, []

    def timed(owner, name):
        real = getattr(owner, name)
        return patch.object(
            owner, name, lambda *a: spent.setdefault(name, []).append(seconds(real, *a))
        )

    with (
        tempfile.TemporaryDirectory() as folder,
        timed(Checkpoints, "begin"),
        timed(actors, "form_opinion"),
    ):
        settings = {"output": folder, "cache_dir": None, "model": {"name": MODEL}}
        config = prefray.load_config(settings, ["checkpoint.every=5", "train.max_steps=14"])
        setup = prefray.train(config, train_data=rows, callbacks=[lines.append]).summary["setup"]
    gaps = np.diff([line["time"] for line in lines])
    usual = np.median(gaps[:4])
    print(
        f"The probe takes {spent['form_opinion'][0]:.2f} s,"
        f" after a pass of {setup['reference_pass']['last']:.1f} s"
    )
    print(
        f"An update takes {usual:.2f} s, and training waits {np.round(spent['begin'], 2)} s to save"
    )
    print(f"With its writing, a save delays training by {(gaps[4:] - usual).sum() / 2:.2f} s")


def at_scale(count):
    """The features come from a pool, in place of the file that a run maps."""
    pool = np.random.default_rng(0).normal(0.01, 1, (10_007, MOST_FEATURES)).astype(np.float32)
    given = (
        (lambda pairs: pool[pairs % len(pool)]),
        np.ones(count),
        np.arange(count),
        np.ones(count),
    )
    took, mib = growth([os.getpid()], seconds, held_out_margins, *given)
    print(f"{count:,} pairs of {MOST_FEATURES:,} features: {took:.0f} s and {mib:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=1_000_000)
    asked = parser.parse_args()
    prepare_environment()
    rows = whole_snippets(np.random.default_rng(0), asked.data)[0]
    apart(reading, rows)
    in_a_run(rows)
    apart(at_scale, asked.pairs)


if __name__ == "__main__":
    main()
