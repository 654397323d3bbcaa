"""Pairs a second of online DPO in prefray and in TRL 1.20, side by side, on transformers.

    pip install --no-deps --target trl-1.20 trl==1.20.0
    PYTHONPATH=trl-1.20 python -m benchmarks.online_speed REVIEWS [...]

docs/online.md gives the method.
"""

import argparse
import os
import random
import statistics
import tempfile
from pathlib import Path

import prefray
from benchmarks.speed import apart
from examples.sentiment import openings
from prefray.cluster.actor import ALLOCATOR

TRL_SETTINGS = {
    "bf16-eager": {"bf16": True, "attention": "eager"},
    "bf16-sdpa": {"bf16": True, "attention": "sdpa"},
    "fp32-eager": {"bf16": False, "attention": "eager"},
    "fp32-sdpa": {"bf16": False, "attention": "sdpa"},
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", nargs="+", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument(
        "--judge", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--label", default="POSITIVE")
    parser.add_argument("--batch", type=int, default=16, help="prompts an update")
    parser.add_argument("--tokens", type=int, default=64, help="in a reply, at most; TRL's default")
    parser.add_argument("--warmup", type=int, default=2, help="untimed updates")
    parser.add_argument("--updates", type=int, default=5, help="timed updates")
    parser.add_argument("--rounds", type=int, default=3, help="times that each side runs")
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--staleness", nargs="*", type=int, default=[1, 0])
    return parser.parse_args()


def run_prefray(options, prompts, staleness):
    """Pairs a second, and the mean tokens in a reply. A tie or an empty reply gives no pair."""
    lines, updates = [], options.warmup + options.updates

    def note(line):
        lines.append(line)
        return len(lines) == updates

    judge = {"type": "classifier", "name": options.judge, "label": options.label}
    online = {"engine": "transformers", "samples": 2, "max_new_tokens": options.tokens}
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "output": folder,
            "cache_dir": None,
            "model": {"name": options.model},
            "loss": {"type": "dpo"},
            # The generator must be at work for the whole timed stretch, as it is in a long run.
            "train": {"batch_size": options.batch, "max_steps": updates + staleness + 1},
            "online": online | {"max_staleness": staleness, "judge": judge},
        }
        prefray.train(config, train_data=prompts, callbacks=[note])
    timed = lines[options.warmup :]
    seconds = timed[-1]["time"] - lines[options.warmup - 1]["time"]
    busy = {n: round(statistics.mean(x[n] for x in timed), 2) for n in timed[0] if "busy/" in n}
    print(busy, flush=True)
    length = statistics.mean(line["online/length"] for line in timed)
    return sum(line["pairs"] for line in timed) / seconds, length


def run_trl(options, prompts, setting):
    from benchmarks.online_peer import train_online_with_trl

    times, length = train_online_with_trl(options, prompts, **TRL_SETTINGS[setting])
    return options.batch * options.updates / (times[-1] - times[options.warmup - 1]), length


def main():
    options = arguments()
    # TRL gets the allocator settings that prefray gives its actors, and sends no telemetry.
    os.environ |= ALLOCATOR | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    prompts = random.Random(0).sample(openings(options.reviews), 1000)
    sides = {f"TRL, {setting}": (run_trl, setting) for setting in options.trl}
    sides |= {f"prefray, staleness {n}": (run_prefray, n) for n in options.staleness}
    rates = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name, (run, setting) in sides.items():
            rate, length = apart(run, options, prompts, setting)
            rates[name].append(rate)
            print(f"{name}: {rate:.2f} pairs/s, {length:.1f} tokens a reply", flush=True)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    best = max((rate for name, rate in medians.items() if "TRL" in name), default=float("nan"))
    print()
    for name, rate in medians.items():
        print(f"{name:22} {rate:.2f} pairs/s, {rate / best:.2f}x TRL's best")


if __name__ == "__main__":
    main()
