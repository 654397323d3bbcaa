"""The memory that one update of a long pair takes on a CPU, above that of the weights and state.

python -m benchmarks.long_rows
"""

import os
import tempfile
from pathlib import Path

import numpy as np

import prefray
from benchmarks.memory import growth
from benchmarks.noise_tables import table
from benchmarks.paths import SHAPE, rows
from benchmarks.speed import apart
from benchmarks.synthetic import save_llama
from prefray.backends.base import PolicySpec
from prefray.model.memory import MemoryPlan
from prefray.model.objective import PairObjective
from prefray.spec.run import prepare_run
from prefray.workers.trainer import TrainerWorker

PROMPTS = (1024, 4096, 10_240)
WAYS = {"Kept": (False, False), "Recomputed": (True, False), "And in chunks": (True, True)}


def peaks(model):
    settings = {"output": "unused", "cache_dir": None, "model": {"name": model, "lora": {}}}
    config = prefray.load_config(settings, ["data.max_length=16384", "model.quantize=nf4"])
    found = []
    for name, way in WAYS.items():
        found.append([name])
        for prompt in (16, *PROMPTS):  # The first makes the optimizer's state.
            spec = prepare_run(config, rows(1, prompt, 2))
            if prompt == 16:
                policy = PolicySpec.of(config, spec.models.policy, "fp32", 16384)
                trainer = TrainerWorker(policy, PairObjective(config.loss))
                trainer.apply_plan(MemoryPlan(2048, *way))
            arguments = spec.train.batch([0]), np.zeros((1, 2), np.float32), 1e-4
            found[-1] += [round(growth([os.getpid()], trainer.step, *arguments)[1])] * (prompt > 16)
    return found


if __name__ == "__main__":
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.mmap_threshold=65536"  # Freed memory goes back.
    with tempfile.TemporaryDirectory() as folder:
        model = save_llama(Path(folder, "model"), max_position_embeddings=16384, **SHAPE)
        table(f"MiB by prompt tokens, {', '.join(map(str, PROMPTS))}", apart(peaks, model))
