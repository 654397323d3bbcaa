"""The most memory that any rank needs to load, save and export a sharded model, on the CPU.

python -m benchmarks.memory
"""

import os
import re
import tempfile
import threading
from pathlib import Path

import numpy as np

import prefray
from benchmarks.synthetic import save_llama, short_rows
from prefray.backends.base import PolicySpec
from prefray.cluster.actor import ALLOCATOR, gather
from prefray.cluster.placement import Placement, role_needs
from prefray.driver.trainer_group import TrainerGroup
from prefray.model.objective import PairObjective
from prefray.spec.run import prepare_run
from prefray.workers.trainer import TrainerWorker

SHAPE = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 24}


def own_mib(pid):
    """Without mapped files, which the kernel shares between ranks and can drop."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def growth(pids, work, *arguments):
    """The result, and the most that any process rose above where it began."""
    start, rises, done = {pid: own_mib(pid) for pid in pids}, [0.0], threading.Event()

    def watch():
        while not done.wait(0.002):
            rises.append(max(own_mib(pid) - start[pid] for pid in pids))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work(*arguments)
    finally:
        done.set()
        watcher.join()
    return result, max(rises)


def warm_up():
    """Imports take the same memory for any model, so they are not counted."""
    import torch.distributed.checkpoint
    import torch.distributed.fsdp  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    from prefray.backends.zero import import_deepspeed

    import_deepspeed()
    return os.getpid()


def measure(model, folder, backend, ranks):
    settings = {"output": folder, "cache_dir": None, "model": {"name": model}}
    config = prefray.load_config(settings | {"trainer": {"backend": backend, "workers": ranks}})

    spec = prepare_run(config, short_rows(4))

    def load():
        policy = PolicySpec.of(config, spec.models.policy, "fp32", 64)
        trainers = TrainerGroup(workers, policy, PairObjective(config.loss))
        trainers.prepare(64)
        return trainers

    with Placement(role_needs(config), config.cluster).start("trainer") as workers:
        pids = gather([actor.run(warm_up) for actor in workers.actors])
        trainers, loading = growth(pids, load)
        _, exporting = growth(pids, trainers.call, TrainerWorker.export, folder / "model")
        trainers.step(spec.train.batch(np.arange(4)), np.zeros((4, 2), np.float32), 1e-4)
        _, saving = growth(pids, trainers.call, TrainerWorker.save, folder / "checkpoint")
    print(f"{backend:10} {ranks:5} {loading:6.0f} {saving:6.0f} {exporting:6.0f}", flush=True)


def main():
    # Give freed memory back at once, so that one phase cannot hide in what another has left.
    ALLOCATOR["GLIBC_TUNABLES"] = "glibc.malloc.mmap_threshold=65536"
    with tempfile.TemporaryDirectory() as name, prefray.connected():
        model = save_llama(Path(name, "model"), **SHAPE)
        print(f"The model has {(model / 'model.safetensors').stat().st_size >> 20} MiB of weights")
        print("back end   ranks   load   save export  (MiB above the start of each)")
        for backend in ("torch", "deepspeed"):
            for ranks in (1, 2, 4):
                with tempfile.TemporaryDirectory() as folder:
                    measure(model, Path(folder), backend, ranks)


if __name__ == "__main__":
    main()
