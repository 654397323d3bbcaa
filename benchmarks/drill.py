"""Inject seeded faults into runs on three nodes, and compare their weights with a calm run's.

python -m benchmarks.drill [--faults 50]
python -m benchmarks.drill --only trainer-0:save:8 driver:step:6:SIGTERM --results FILE
"""

import argparse
import itertools
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import ray
import torch
from ray.cluster_utils import Cluster
from safetensors.torch import load_file

from benchmarks.synthetic import save_llama, save_rows, short_rows
from prefray.cluster.connect import TOKEN, environment

STEPS, EVERY = 24, 4
BACKENDS = ("torch", "deepspeed")
TARGETS = ("trainer-0", "trainer-1", "reference-0", "node", "driver")
MOMENTS = ("step", "save")
PATIENCE = 600


class Fault(NamedTuple):
    target: str
    moment: str
    step: int
    backend: str = "torch"
    signal: int = signal.SIGKILL

    @classmethod
    def parse(cls, text):
        target, moment, step, name = [*text.split(":"), "SIGKILL"][:4]
        return cls(target, moment, int(step), signal=signal.Signals[name])


class Outcome(NamedTuple):
    weights: dict
    steps: list
    """As metrics.jsonl has them."""
    stall: float
    """The longest wait, after the fault, for an update that the run had not yet made."""
    log: str


@contextmanager
def one_node(jobs=False, **options):
    """With `jobs`, the cluster's `dashboard` is the address at which it takes them."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, agent = a.getsockname()[1], b.getsockname()[1]
    options |= {"include_dashboard": jobs, "object_store_memory": 80 << 20}
    options |= {"dashboard_port": port, "dashboard_agent_listen_port": agent}
    with environment({"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", TOKEN)}):
        cluster = Cluster(initialize_head=True, head_node_args=options)
        cluster.dashboard = f"http://127.0.0.1:{port}"
        try:
            ray.init(cluster.address, logging_level="error", log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@contextmanager
def three_nodes():
    """And a head with no CPUs, so that the loss of a worker never takes the cluster with it."""
    with one_node(num_cpus=0) as cluster:
        for name in "abc":
            add_node(cluster, name)
        yield cluster


def add_node(cluster, name):
    return cluster.add_node(num_cpus=1, object_store_memory=80 << 20, labels={"name": name})


def live_actors():
    """By role and rank."""
    actors = ray._private.state.actors().values()
    return {a["Name"].rpartition("-")[0]: a for a in actors if a["State"] == "ALIVE"}


class Drill:
    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.numbers = cluster, folder, itertools.count()
        self.torn = 0
        """Faults that struck before their save was complete."""
        settings = {
            "model": {"name": str(save_llama(folder / "model")), "precision": "fp32"},
            "data": {"train": str(save_rows(folder, short_rows(4 * STEPS)))},
            "loss": {"type": "dpo"},
            "train": {"batch_size": 4, "learning_rate": 1e-3},
            "trainer": {"workers": 2, "tokens_per_pack": 30},
            "checkpoint": {"every": EVERY},
        }
        (folder / "run.yaml").write_text(json.dumps(settings))

    def run(self, backend, fault=None):
        output = self.folder / f"run-{next(self.numbers)}"
        command = [sys.executable, "-m", "prefray", "train", self.folder / "run.yaml"]
        if fault and fault.signal == signal.SIGSTOP:
            command.append("cluster.timeout=20")
        command += [f"output={output}", f"cache_dir={output}.cache", f"trainer.backend={backend}"]
        if fault and fault.target == "reference-0":  # Or it would be gone by the first update.
            command.append("reference.workers=1")
        log = output.with_suffix(".log")

        def start():
            environment = os.environ | {"RAY_ADDRESS": self.cluster.address}
            with log.open("a") as file:
                return subprocess.Popen(command, env=environment, stdout=file, stderr=file)

        driver = start()
        try:
            if fault:
                self.strike(fault, output, driver)
            if fault and fault.target == "driver":
                driver.wait(PATIENCE)
                driver = start()
            stall = longest_stall(output, driver)
        finally:
            driver.kill()
            driver.wait()
        if driver.returncode:
            raise RuntimeError(f"{fault} ended the run:\n{log.read_text()}")
        files = sorted((output / "model").glob("*.safetensors"))
        weights = {name: weight for file in files for name, weight in load_file(file).items()}
        steps = [json.loads(line)["step"] for line in logged(output)]
        return Outcome(weights, steps, stall, log.read_text())

    def strike(self, fault, output, driver):
        wait_until(lambda: logged(output), driver)
        actors = live_actors()
        victim = actors.get(fault.target, actors["trainer-1"])
        nodes = {node.node_id: node for node in self.cluster.worker_nodes}
        if fault.moment == "save":
            checkpoint = output / f"checkpoints/step-{fault.step // EVERY * EVERY}"
            wait_until(checkpoint.exists, driver, pause=0.002)
        else:
            wait_until(lambda: len(logged(output)) >= fault.step, driver)
        pid = driver.pid if fault.target == "driver" else victim["Pid"]
        with suppress(ProcessLookupError):
            os.kill(pid, fault.signal)
        if fault.moment == "save":
            self.torn += not (checkpoint / "state.json").exists()
        if fault.target == "node":
            self.cluster.remove_node(nodes[victim["Address"]["NodeID"]], allow_graceful=False)

    def replace_lost_nodes(self):
        while len(self.cluster.worker_nodes) < 3:
            add_node(self.cluster, "spare")


def logged(output):
    path = output / "metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def wait_until(condition, driver, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if driver.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError("the run ended or stood still before its fault")
        time.sleep(pause)


def longest_stall(output, driver):
    most, since, longest = len(logged(output)), time.monotonic(), 0.0
    while driver.poll() is None and time.monotonic() - since < PATIENCE:
        if len(logged(output)) > most:
            most, longest = len(logged(output)), max(longest, time.monotonic() - since)
            since = time.monotonic()
        time.sleep(0.05)
    return longest


def is_whole(outcome, calm):
    same = outcome.weights.keys() == calm.weights.keys() and all(
        torch.equal(weight, calm.weights[name]) for name, weight in outcome.weights.items()
    )
    return same and outcome.steps == list(range(1, STEPS + 1))


def was_felt(outcome):
    return "Restart 1" in outcome.log or outcome.log.count("Starting Ray") > 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only", type=Fault.parse, nargs="+", metavar="TARGET:MOMENT:STEP[:SIGNAL]"
    )
    parser.add_argument("--results", type=Path, help="a JSON file of each outcome and log")
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)
    kinds = itertools.cycle(itertools.product(BACKENDS, MOMENTS, TARGETS))
    faults = arguments.only or [
        Fault(target, moment, draw.randint(EVERY, STEPS - 2 * EVERY), backend)
        for backend, moment, target in itertools.islice(kinds, arguments.faults)
    ]
    stalls, results = {}, []
    with tempfile.TemporaryDirectory() as name, three_nodes() as cluster:
        drill = Drill(cluster, Path(name))
        calm = {backend: drill.run(backend) for backend in {fault.backend for fault in faults}}
        for fault in faults:
            outcome = drill.run(fault.backend, fault)
            drill.replace_lost_nodes()
            same = is_whole(outcome, calm[fault.backend])
            results.append({"whole": same, "felt": was_felt(outcome), "log": outcome.log})
            stalls.setdefault(fault.target.partition("-")[0], []).append(outcome.stall)
            print(*fault[:4], "same" if same else "DIFFERENT", f"{outcome.stall:.1f} s", flush=True)
    if arguments.results:
        arguments.results.write_text(json.dumps(results))
    whole, felt = (sum(result[key] for result in results) for key in ("whole", "felt"))
    print(f"{felt} of {len(faults)} faults stopped their run; {whole} runs have the calm weights")
    print(f"{drill.torn} faults struck in the middle of a save")
    for target, seconds in stalls.items():
        print(f"{target}: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")
    sys.exit(not whole == felt == len(faults))


if __name__ == "__main__":
    main()
