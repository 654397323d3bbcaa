"""What a row of K ranked replies costs in cache, memory and time, for each of its replies.

python -m benchmarks.groups [--replies 2 8 64]
"""

import argparse
import random
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import prefray
from benchmarks.synthetic import WORDS, save_llama, save_rows
from prefray.spec.run import prepare_run

TOKENS, REPLIES_IN_ALL, REPLIES_IN_A_BATCH = 100, 2048, 128
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}


def ranked_rows(replies):
    draw = random.Random(0)

    def text():
        return "".join(draw.choices(WORDS, k=TOKENS))

    return [
        {
            "prompt": text(),
            "responses": [text() for _ in range(replies)],
            "ranks": [*range(replies)],
        }
        for _ in range(REPLIES_IN_ALL // replies)
    ]


def measure(model, folder, replies):
    settings = {
        "output": folder / "output",
        "cache_dir": folder / "cache",
        "model": {"name": model},
        "data": {"train": save_rows(folder, ranked_rows(replies))},
        "train": {"batch_unit": "row", "batch_size": REPLIES_IN_A_BATCH // replies},
    }
    config, started = prefray.load_config(settings), time.perf_counter()
    prepare_run(config)
    preparing = time.perf_counter() - started
    cache = sum(file.stat().st_size for file in (folder / "cache/tokens").iterdir())
    tracemalloc.start()
    spec = prepare_run(config)
    batch = spec.train.batch(next(iter(spec.order)))
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    times = []
    prefray.train(config, callbacks=[lambda metrics: times.append(metrics["time"])])
    return {
        "replies a row": replies,
        "pairs in a batch": len(batch),
        "cache bytes": cache // REPLIES_IN_ALL,
        "memory bytes": memory // REPLIES_IN_ALL,
        "preparing ms": round(1000 * preparing / REPLIES_IN_ALL, 2),
        "training ms": round(1000 * float(np.median(np.diff(times))) / REPLIES_IN_A_BATCH, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, nargs="+", default=[2, 8, 64])
    with tempfile.TemporaryDirectory() as name, prefray.connected():
        model = save_llama(Path(name, "model"), **SHAPE)
        for replies in parser.parse_args().replies:
            with tempfile.TemporaryDirectory() as folder:
                print(measure(model, Path(folder), replies), flush=True)


if __name__ == "__main__":
    main()
