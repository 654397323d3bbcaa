"""Time each feature through the command line, the Python API and a submitted job.

python -m benchmarks.features [CASE ...]

The model has SmolLM2-135M's layers, but 8 of them, and random weights. Useful FLOPs are 8 for each
weight and token (6 with LoRA), with the head on replies only, plus causal attention's. A start that
a batch's prompts share counts once.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.drill import logged, one_node
from benchmarks.speed import seconds_a_batch
from benchmarks.synthetic import WORDS, save_llama, save_rows
from prefray import load_config

WIDTH, INNER, LAYERS, UPDATES = 576, 1536, 8, 4
SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
}
LAYER_WEIGHTS = LAYERS * (WIDTH * (2 * WIDTH + 2 * 192) + 3 * WIDTH * INNER)
ZERO = "trainer.backend=deepspeed trainer.zero_stage="
ONLINE = f"online.max_new_tokens=64 online.judge.path={Path.cwd()}/examples/rewards.py:brevity"
INTERFACES = ("command line", "Python", "job")


class Case(NamedTuple):
    overrides: str = ""
    tokens: tuple = (120, 80, 50)
    """In the prompt and in each reply."""
    shared: int = 0
    """How many tokens all prompts start with."""
    batch: int = 16
    vocabulary: int = 4096
    command: str = "train"


CASES = {
    "plain": Case(),
    "short rows": Case(tokens=(8, 8, 8), batch=128),
    "long prompts": Case(tokens=(2000, 32, 32), batch=2),
    "one system prompt": Case(tokens=(520, 80, 50), shared=400, batch=8),
    "long replies": Case(tokens=(32, 1000, 1000), batch=2),
    "8,000-token rows": Case(tokens=(7000, 990, 990), batch=1),
    "152k vocabulary": Case(vocabulary=151_936, batch=8),
    "LoRA": Case("model.lora={}"),
    "QLoRA": Case("model.lora={} model.quantize=nf4"),
    "recomputing": Case("trainer.recompute=true"),
    "FSDP2, 2 ranks": Case("trainer.workers=2"),
    "ZeRO-2, 2 ranks": Case(f"{ZERO}2 trainer.workers=2"),
    "ZeRO-3, 2 ranks": Case(f"{ZERO}3 trainer.workers=2"),
    "saving each update": Case("checkpoint.every=1"),
    "prefray eval": Case("data.eval={data}", command="eval"),
    "prefray audit": Case(command="audit"),
    "online": Case(ONLINE, batch=8),
}


def rows(case):
    """Each word or letter is one token, and so is the end marker."""
    draw = random.Random(0)

    def text(count):
        """Its first letter keeps it from sharing a start with others by chance."""
        words = (draw.choice(WORDS) for _ in range(count - 1))
        return chr(draw.randrange(33, 127)) + "".join(words)

    prompt, chosen, rejected = case.tokens
    system = text(case.shared) if case.shared else ""
    return [
        {
            "prompt": system + text(prompt - case.shared),
            "chosen": text(chosen - 1),
            "rejected": text(rejected - 1),
        }
        for _ in range(case.batch * UPDATES)
    ]


def useful_flops(case):
    prompt, *replies = case.tokens
    attended = prompt**2 / 2 + sum(reply * (prompt + reply / 2) for reply in replies)
    products = LAYER_WEIGHTS * sum(case.tokens) + WIDTH * case.vocabulary * sum(replies)
    products -= LAYER_WEIGHTS * case.shared * (1 - 1 / case.batch)
    return (6 if "lora" in case.overrides else 8) * products + 16 * LAYERS * WIDTH * attended


def timed(command):
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return time.perf_counter() - started


def launch(case, interface, config, model):
    """Seconds for the whole command. A job's cluster is already up."""
    command = [sys.executable, "-m", "prefray", case.command, config]
    call = f"{case.command}({str(config)!r})"
    if case.command == "eval":
        command += ["--model", model]
        call = f"evaluate({str(config)!r}, model={str(model)!r})"
    if interface == "Python":
        return timed([sys.executable, "-c", f"import prefray; prefray.{call}"])
    if interface == "job":
        with one_node(jobs=True, num_cpus=os.cpu_count()) as cluster:
            ray = [Path(sys.executable).with_name("ray"), "job", "submit"]
            return timed([*ray, "--address", cluster.dashboard, "--", *command])
    return timed(command)


def measure(name, case, interface, folder):
    model = save_llama(folder / "model", vocab_size=case.vocabulary, **SHAPE)
    data, output = save_rows(folder, rows(case)), folder / "output"
    settings = {
        "output": output,
        "cache_dir": None,
        "model": {"name": model},
        "data": {"train": data, "max_length": 8192, "eval_share": None},
        "train": {"batch_size": case.batch},
    }
    overrides = case.overrides.replace("{data}", str(data)).split()
    (config := folder / "run.yaml").write_text(load_config(settings, overrides).model_dump_json())
    line = f"{name:20} {interface:12} {launch(case, interface, config, model):5.1f} s in all"
    if case.command == "train":
        times = [json.loads(update)["time"] for update in logged(output)]
        scoring = seconds_a_batch(json.loads((output / "summary.json").read_text())["setup"])
        rate = case.batch / ((times[-1] - times[0]) / (UPDATES - 1) + scoring)
        line += f", {rate:6.2f} pairs/s"
        if name != "online":
            line += f", {rate * useful_flops(case) / 1e9:3.0f} GFLOP/s"
    if "checkpoint" in case.overrides:
        (output / "summary.json").unlink()
        line += f"; resumed and exported in {launch(case, interface, config, model):.1f} s"
    print(line, flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        for interface in INTERFACES:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, CASES[name], interface, Path(folder))
