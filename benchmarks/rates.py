"""What SmolLM2 learns in a short run: at about its default learning rate, an eighth of it, and 8x.

    python -m benchmarks.rates DATA

DATA holds rt-polarity.pos and rt-polarity.neg. The better reply is a positive snippet.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import prefray
from benchmarks.noise import warm_actors
from benchmarks.noise_tables import table
from benchmarks.noise_tasks import whole_snippets

METHODS = {
    "DPO": (8e-6, ["loss.type=dpo"]),
    "DPO with LoRA": (8e-5, ["loss.type=dpo", "model.lora={}"]),
    "Reward model": (4e-5, ["loss.type=dpo", "model.head=reward"]),
    "SFT": (8e-5, ["loss.type=sft"]),
}


def result(folder, rows, rate, overrides):
    settings = {
        "output": tempfile.mkdtemp(dir=folder),
        "cache_dir": folder,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "train": {"batch_size": 16, "learning_rate": rate},
        "eval": {"every": 10**6},
        "checkpoint": {"every": None},
    }
    config = prefray.load_config(settings, overrides)
    found = prefray.train(config, train_data=rows[0], eval_data=rows[1]).summary["eval"]
    if "accuracy" not in found:
        return f"loss {found['loss']:.2f}"
    drift = f", {found['rewards/chosen'] / config.loss.beta:+.1f} nats" * config.uses_reference
    return f"{found['accuracy']:.1%}, loss {found['loss']:.3f}{drift}"


def main():
    rows = whole_snippets(np.random.default_rng(0), Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder, prefray.connected(), warm_actors():
        found = [
            [name, rate, *(result(folder, rows, rate * x, overrides) for x in (1 / 8, 1, 8))]
            for name, (rate, overrides) in METHODS.items()
        ]
    table("Method, Rate, At an eighth, At that rate, At 8x", found)


if __name__ == "__main__":
    main()
