"""Pairs a second in prefray and in tuned TRL, side by side, on the same token ids.

    python -m benchmarks.speed FILE_OR_HUB_ID [...]

docs/performance.md gives the method.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import prefray
from prefray.cluster.actor import ALLOCATOR
from prefray.driver.job import prepare_job
from prefray.driver.references import BATCHES_AHEAD
from prefray.model.load import fastest_precision

ON_GPU = torch.cuda.is_available()


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="use only the model's shape")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=fastest_precision())
    parser.add_argument("--batch", type=int, default=64 if ON_GPU else 8, help="pairs an update")
    parser.add_argument("--warmup", type=int, default=3 if ON_GPU else 2, help="untimed updates")
    parser.add_argument("--updates", type=int, default=8, help="timed updates")
    parser.add_argument("--rounds", type=int, default=3, help="times that each side runs")
    parser.add_argument("--no-compile", action="store_true", help="skip TRL with torch.compile")
    return parser.parse_args()


def config(options, data, folder):
    # The reference must be at work for the whole timed stretch, as it is in a long run.
    steps = options.warmup + options.updates + BATCHES_AHEAD
    return {
        "output": tempfile.mkdtemp(dir=folder),
        "cache_dir": str(Path(folder, "cache")),
        "model": {"name": options.model, "precision": options.precision},
        "data": {"train": data},
        "loss": {"type": "dpo"},
        "train": {"batch_size": options.batch, "max_steps": steps},
    }


def run_prefray(settings, updates):
    """The time at the end of each update, from the start."""
    times = []

    def note(metrics):
        times.append(metrics["time"])
        return len(times) == updates

    prefray.train(settings, callbacks=[note])
    return times


def run_trl(options, batches, setting):
    from benchmarks.peer import train_with_trl

    started = time.perf_counter()
    log = train_with_trl(options.model, batches, bf16=options.precision == "bf16", **setting)
    return [update["time"] - started for update in log]


def apart(function, *args):
    """Call in a new process, so that no run inherits another's memory or compiled kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def tune_trl(options, batches):
    """For each kernel, double the micro-batch for as long as that is faster and fits."""
    kernels = [{"attention": "sdpa"}, {"attention": "eager"}]
    if ON_GPU:
        kernels = [{}, {"use_liger_kernel": True}]
    trials = []
    for kernel in kernels:
        last = float("inf")
        for size in (2**power for power in itertools.count(2 if ON_GPU else 0)):
            setting = {**kernel, "micro_batch": size, "gradient_checkpointing": False}
            if options.batch % size:
                break
            try:
                times = apart(run_trl, options, batches, setting)
            except (torch.OutOfMemoryError, ImportError) as error:
                print(f"TRL with {setting}: {error!r:.100}", flush=True)
                break
            seconds = times[-1] - times[-2]
            print(f"TRL with {setting}: {seconds:.1f} s for an update", flush=True)
            trials.append((seconds, setting))
            if seconds > last:
                break
            last = seconds
    return min(trials, key=lambda trial: trial[0])[1]


def compare(options, data):
    updates = options.warmup + options.updates
    with tempfile.TemporaryDirectory() as folder:
        job = prepare_job(prefray.load_config(config(options, data, folder)))
        batches = [job.train.take(batch) for batch in itertools.islice(job.order, updates)]
        tuned = tune_trl(options, batches[: options.warmup])
    peers = {"TRL, tuned": tuned}
    if not options.no_compile:
        peers["TRL, tuned, compiled"] = tuned | {"torch_compile": True}
    runs = {name: [] for name in (*peers, "prefray, cold cache", "prefray, warm cache")}
    for _ in range(options.rounds):
        for name, setting in peers.items():
            runs[name].append(apart(run_trl, options, batches, setting))
        with tempfile.TemporaryDirectory() as folder:
            for name in ("prefray, cold cache", "prefray, warm cache"):
                runs[name].append(apart(run_prefray, config(options, data, folder), updates))

    timed = [pair for batch in batches[options.warmup :] for pair in batch]
    tokens = [
        statistics.mean(x) for x in zip(*((len(p.prompt), *p.lengths) for p in timed), strict=True)
    ]
    print(f"\n{data}: mean tokens {[round(x) for x in tokens]}; TRL uses {json.dumps(tuned)}")
    rates = {
        name: [len(timed) / (times[-1] - times[options.warmup - 1]) for times in rounds]
        for name, rounds in runs.items()
    }
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, rate in medians.items():
        each = ", ".join(f"{value:.3f}" for value in rates[name])
        ratios = " / ".join(f"{rate / medians[peer]:.2f}x" for peer in peers)
        first = ", ".join(f"{times[0]:.0f}" for times in runs[name])
        print(f"  {name:21} {rate:.3f} pairs/s ({each})  {ratios}  first update: {first} s")


def main():
    options = arguments()
    # TRL gets the allocator settings that prefray gives its actors, and sends no telemetry.
    os.environ |= ALLOCATOR | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        if options.random_weights:
            shape = AutoConfig.from_pretrained(options.model)
            AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
            AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)
            options.model = folder
        for data in options.data:
            compare(options, data)


if __name__ == "__main__":
    main()
