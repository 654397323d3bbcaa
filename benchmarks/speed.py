"""Pairs a second in prefray and in tuned TRL, side by side, on the same token ids.

    python -m benchmarks.speed FILE_OR_HUB_ID [...]

docs/performance.md gives the method.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import prefray
from prefray.cluster.actor import ALLOCATOR
from prefray.model.load import fastest_precision
from prefray.spec.run import prepare_run

ON_GPU = torch.cuda.is_available()


def add_arguments(parser):
    parser.add_argument("data", nargs="+", help="files or hub ids")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=fastest_precision())
    parser.add_argument("--batch", type=int, default=64 if ON_GPU else 8, help="pairs an update")
    parser.add_argument("--warmup", type=int, default=3 if ON_GPU else 2, help="untimed updates")
    parser.add_argument("--updates", type=int, default=8, help="timed updates")
    parser.add_argument("--rounds", type=int, default=1, help="times that each side runs")
    parser.add_argument("--compiled-peer", action="store_true", help="also time TRL compiled")
    parser.add_argument("--warm-cache", action="store_true", help="also time prefray's second run")


def config(options, data, folder):
    return {
        "output": tempfile.mkdtemp(dir=folder),
        "cache_dir": str(Path(folder, "cache")),
        "model": {"name": options.model, "precision": options.precision},
        "data": {"train": data, "eval_share": None},
        "loss": {"type": "dpo"},
        "train": {"batch_size": options.batch, "max_steps": options.warmup + options.updates},
    }


def run_prefray(settings, **data):
    """The time at the end of each update, from the start.

    The reference has done its pass before the first, so each later one gets a batch's share of it.
    """
    lines = []
    setup = prefray.train(settings, callbacks=[lines.append], **data).summary["setup"]
    return [line["time"] + n * seconds_a_batch(setup) for n, line in enumerate(lines)]


def seconds_a_batch(setup):
    found = setup.get("reference_pass")
    return (found["last"] - found["first"]) / (found["batches"] - 1) if found else 0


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
    kernels = [{"use_liger_kernel": True}] if ON_GPU else [{}, {"attention": "eager"}]
    trials = []
    for kernel in kernels:
        last = float("inf")
        for size in (2**power for power in itertools.count(2 if ON_GPU else 0)):
            setting = {**kernel, "micro_batch": size, "gradient_checkpointing": False}
            if options.batch % size:
                break
            gc.collect()
            torch.cuda.empty_cache()
            try:
                times = run_trl(options, batches, setting)
            except torch.OutOfMemoryError:
                print(f"TRL with {setting} runs out of memory", flush=True)
                break
            seconds = times[-1] - times[-2]
            print(f"TRL with {setting}: {seconds:.2f} s for an update", flush=True)
            trials.append((seconds, setting))
            if seconds > last:
                break
            last = seconds
    return min(trials, key=lambda trial: trial[0])[1]


def useful_flops(model, pairs):
    """Six for each weight and token in the policy and two in the reference, each prompt once."""
    with torch.device("meta"):
        shape = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    replies, prompts = sum(sum(p.lengths) for p in pairs), sum(len(p.prompt) for p in pairs)
    layers, head = shape.num_parameters(exclude_embeddings=True), shape.lm_head.weight.numel()
    layers -= 0 if shape.config.tie_word_embeddings else head
    return 8 * (layers * (prompts + replies) + head * replies)


def compare(options, data):
    """Print and return each side's speed on one data set."""
    updates = options.warmup + options.updates
    with tempfile.TemporaryDirectory() as folder:
        spec = prepare_run(prefray.load_config(config(options, data, folder)))
        batches = [spec.train.take(batch) for batch in itertools.islice(spec.order, updates)]
    # The costliest batch decides what fits.
    longest = max(batches, key=lambda b: sum(len(p.prompt) + max(p.lengths) for p in b))
    tuned = apart(tune_trl, options, [longest] * 2)
    peers = {"TRL, tuned": tuned}
    if options.compiled_peer:
        peers["TRL, tuned, compiled"] = tuned | {"torch_compile": True}
    ours = ["prefray", *["prefray, warm cache"] * options.warm_cache]
    runs = {name: [] for name in (*peers, *ours)}
    for _ in range(options.rounds):
        for name, setting in peers.items():
            runs[name].append(apart(run_trl, options, batches, setting))
        with tempfile.TemporaryDirectory() as folder:
            for name in ours:
                runs[name].append(apart(run_prefray, config(options, data, folder)))

    timed = [pair for batch in batches[options.warmup :] for pair in batch]
    tokens = np.mean([(len(pair.prompt), *pair.lengths) for pair in timed], axis=0).round().tolist()
    flops, sides = useful_flops(options.model, timed), {}
    print(f"\n{data}: mean tokens {tokens}; TRL uses {json.dumps(tuned)}")
    for name, rounds in runs.items():
        seconds = statistics.median(times[-1] - times[options.warmup - 1] for times in rounds)
        sides[name] = side = {
            "pairs_per_second": len(timed) / seconds,
            "useful_tflops": flops / seconds / 1e12,
            "first_update_seconds": statistics.median(times[0] for times in rounds),
        }
        side["over_tuned_trl"] = side["pairs_per_second"] / sides["TRL, tuned"]["pairs_per_second"]
        print(f"  {name:21}", ", ".join(f"{key} {value:.4g}" for key, value in side.items()))
    return {"data": Path(data).name, "mean_tokens": tokens, "trl_settings": tuned, "sides": sides}


def prepare_environment():
    """TRL gets the allocator settings that prefray gives its actors, and sends no telemetry."""
    os.environ |= ALLOCATOR | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    prepare_environment()
    for data in options.data:
        compare(options, data)


if __name__ == "__main__":
    main()
