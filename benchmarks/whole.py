"""The whole command in prefray and in tuned TRL, from a new process to the exported model.

python -m benchmarks.whole FILE [--pairs 96]

TRL is given token ids, so its time leaves out the tokenising that prefray's includes.
"""

import argparse
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import prefray
from prefray.cluster.actor import ALLOCATOR
from prefray.model.load import fastest_precision
from prefray.spec.run import prepare_run

TRL = """
import pickle, sys
from benchmarks.peer import train_with_trl
model, batches, settings = pickle.load(open(sys.argv[1], "rb"))
train_with_trl(model, batches, **settings)
"""
PEER = '{"attention": "eager", "micro_batch": 1}'
"""What benchmarks.speed finds fastest for HH on a CPU without bf16. With bf16 it is 2 pairs."""


def timed(command, marker, first_only=False):
    """Seconds until a line with the marker, and until the end."""
    started, first = time.perf_counter(), None
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *command], **options) as process:
        for line in process.stdout:
            if marker in line and first is None:
                first = time.perf_counter() - started
                if first_only:
                    process.terminate()
    if process.returncode and not first_only:
        raise RuntimeError(f"{command[:3]} failed")
    return first, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=96)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--peer", type=json.loads, default=PEER, help="TRL's tuned settings")
    options = parser.parse_args()
    os.environ |= ALLOCATOR | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as name, options.data.open() as lines:
        folder = Path(name)
        (folder / "pairs.jsonl").write_text("".join(itertools.islice(lines, options.pairs)))
        settings = {
            "output": str(folder / "cold"),
            "cache_dir": str(folder / "cache"),
            "model": {"name": options.model},
            "data": {"train": str(folder / "pairs.jsonl"), "eval_share": None},
            "train": {"batch_size": options.batch},
        }
        (folder / "run.yaml").write_text(json.dumps(settings))
        spec = prepare_run(prefray.load_config(settings, ["cache_dir=null"]))
        batches = [spec.train.take(batch) for batch in spec.order]
        peer = options.peer | {"gradient_checkpointing": False, "export": folder / "trl"}
        peer["bf16"] = fastest_precision() == "bf16"
        (folder / "job").write_bytes(pickle.dumps((options.model, batches, peer)))

        train = ["-m", "prefray", "train", folder / "run.yaml"]
        theirs = timed(["-u", "-c", TRL, folder / "job"], "TRL has made update 1")
        cold = timed(train, "Update 1/")
        warm = timed([*train, f"output={folder / 'warm'}"], "Update 1/", first_only=True)
    print(f"{len(spec.train)} pairs. Seconds to the first update, and for the whole command:")
    print(f"  TRL, tuned            {theirs[0]:5.1f} {theirs[1]:6.1f}")
    print(f"  prefray, cold caches  {cold[0]:5.1f} {cold[1]:6.1f}  {theirs[1] / cold[1]:.2f}x")
    print(f"  prefray, warm caches  {warm[0]:5.1f}")


if __name__ == "__main__":
    main()
