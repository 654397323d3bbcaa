"""How well the stages of online training overlap, when each is made to take a known time.

    python -m benchmarks.overlap

The run is a real one, of a tiny model. Each role's work is followed by a sleep up to its time.
"""

import statistics
import tempfile
import time
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import prefray
from benchmarks.synthetic import save_llama, short_rows
from prefray.cluster.actor import gather
from prefray.cluster.connect import connected
from prefray.driver.online.source import OnlineSource

CASES = [  # Seconds for the generator, the judge, the reference and the trainer; the staleness.
    ((1.0, 0.2, 0.2, 0.5), 0),
    ((1.0, 0.2, 0.2, 0.5), 1),
    ((0.5, 0.2, 0.2, 1.0), 1),
    ((0.4, 1.0, 0.2, 0.4), 1),
    ((0.4, 0.2, 1.0, 0.4), 1),
    ((1.0, 0.1, 0.1, 1.0), 1),
    ((1.0, 1.0, 1.0, 1.0), 1),
    ((1.0, 1.0, 1.0, 1.0), 2),
]
WARMUP, UPDATES = 3, 10
# What each role calls once for each batch.
INNER = {
    "generator": lambda role: (role.engine, "generate"),
    "judge": lambda role: (role, "answers"),
    "reference": lambda role: (role, "by_pack"),
    "trainer": lambda role: (role, "by_pack"),
}


def stretch(role, name, seconds):
    """Runs in the actor."""
    owner, method = INNER[name](role)
    work = getattr(owner, method)

    @wraps(work)
    def slowly(*args):
        end = time.perf_counter() + seconds
        result = work(*args)
        time.sleep(max(0, end - time.perf_counter()))
        return result

    setattr(owner, method, slowly)


def measure(folder, seconds, staleness):
    batches = OnlineSource.batches

    def stretched(source):
        for name, time_ in zip(INNER, seconds, strict=True):
            gather(source.roles[name].call(stretch, name, time_))
        return batches(source)

    config = {
        "output": tempfile.mkdtemp(dir=folder),
        "cache_dir": None,
        "model": {"name": folder / "model"},
        "train": {"batch_size": 4, "max_steps": WARMUP + UPDATES + staleness},
        "online": {"max_new_tokens": 8, "max_staleness": staleness},
    }
    lines = []
    with patch.object(OnlineSource, "batches", stretched):
        prefray.train(
            config,
            train_data=short_rows(100),
            judge=lambda _, replies: [sum(reply.encode()) for reply in replies],
            callbacks=[lines.append],
        )
    timed = lines[WARMUP : WARMUP + UPDATES]
    busy = [statistics.mean(line[f"busy/{name}"] for line in timed) for name in INNER]
    return (timed[-1]["time"] - lines[WARMUP - 1]["time"]) / UPDATES, busy


def main():
    with tempfile.TemporaryDirectory() as name, connected():
        save_llama(Path(name, "model"))
        results = [measure(Path(name), *case) for case in CASES]
    print(f"\nSeconds for the {', '.join(INNER)}")
    for (seconds, staleness), (period, busy) in zip(CASES, results, strict=True):
        print(
            f"{seconds} (measured {', '.join(f'{x:.2f}' for x in busy)}), staleness {staleness}:"
            f" {period:.3f} s an update, {period / max(seconds) - 1:+.1%} on the slowest stage"
        )


if __name__ == "__main__":
    main()
