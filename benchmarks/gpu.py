"""The GPU tests, then prefray beside tuned TRL, with all results in one file. It needs no hub.

    python -m benchmarks.gpu hh.jsonl ultrafeedback.jsonl [--results gpu.json]

The model has Qwen2.5-1.5B's shape and random weights, and its tokenizer is trained on the files.
Without a GPU it all runs on the CPU with a tiny model, which shows only that the command works.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from benchmarks import speed

DEVICE = "cuda" if speed.ON_GPU else "cpu"
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "cuda": {**dict(zip(SIZES, (1536, 8960, 28, 12), strict=True)), "vocab_size": 151_936},
    "cpu": {**dict(zip(SIZES, (32, 64, 2, 4), strict=True)), "vocab_size": 512},
}


def save_random_model(folder, files):
    shape = SHAPES[DEVICE]
    lines = (line for file in files for line in Path(file).read_text().splitlines())
    texts = (text for line in lines for text in json.loads(line).values() if isinstance(text, str))
    bpe = ByteLevelBPETokenizer()
    size = min(shape["vocab_size"], 16_384)
    bpe.train_from_iterator(texts, size, show_progress=False, special_tokens=["<|endoftext|>"])
    ends = dict.fromkeys(["eos_token", "pad_token"], "<|endoftext|>")
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **ends).save_pretrained(folder)
    config = Qwen2Config(**shape, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def describe_machine():
    """With the rate of a large bf16 matrix product, which no training can pass."""
    size, repeats = (8192, 500) if speed.ON_GPU else (256, 5)
    a, b = torch.randn(2, size, size, device=DEVICE, dtype=torch.bfloat16)
    (a @ b)[0, 0].item()
    started = time.perf_counter()
    [(a @ b)[0, 0].clone() for _ in range(repeats)][-1].item()
    return {
        "device": torch.cuda.get_device_name() if speed.ON_GPU else "CPU",
        "matrix_tflops": 2 * size**3 * repeats / (time.perf_counter() - started) / 1e12,
        "python": sys.version.split()[0],
        **{name: version(name) for name in ("torch", "transformers", "trl", "ray", "deepspeed")},
    }


def run_tests(folder):
    """Each test's outcome, with the figures that it recorded."""
    report = Path(folder, "tests.xml")
    # Most of their time goes to compiling, which takes a core and not the GPU.
    where = [f"-n={min(8, os.cpu_count() // 2)}"] if speed.ON_GPU else ["--on-cpu"]
    command = ["-m", "pytest", "-q", "-m", "gpu", "tests/gpu", f"--junitxml={report}", *where]
    subprocess.run([sys.executable, *command, "-o", "junit_family=xunit1"], check=False)
    return {
        case.get("name"): {
            "outcome": next((part.tag for part in case if part.tag != "properties"), "passed"),
            **{found.get("name"): float(found.get("value")) for found in case.iter("property")},
        }
        for case in ElementTree.parse(report).iter("testcase")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    speed.add_arguments(parser)
    parser.add_argument("--results", type=Path, default="gpu.json")
    parser.add_argument("--only", choices=["tests", "speed"])
    options, started = parser.parse_args(), time.monotonic()
    speed.prepare_environment()
    results = {"tests": {}, "speed": []}

    def write():
        results["seconds"] = round(time.monotonic() - started)
        options.results.write_text(json.dumps(results, indent=2) + "\n")

    with tempfile.TemporaryDirectory() as folder:
        if options.only != "speed":
            results["tests"] = run_tests(folder)
        write()
        results["machine"] = speed.apart(describe_machine)
        if options.only != "tests":
            options.model = str(Path(folder, "model"))
            speed.apart(save_random_model, options.model, options.data)
            for data in options.data:
                results["speed"].append(speed.compare(options, data))
                write()
    write()
    print(f"The results are in {options.results}")
    sys.exit(any(test["outcome"] in ("failure", "error") for test in results["tests"].values()))


if __name__ == "__main__":
    main()
