"""From a file to token ids: time against TRL's, and how time and memory grow with the rows.

    python -m benchmarks.prepare FILE.jsonl [...] [--rows 20000] [--no-trl]

The file's rows are repeated up to each count. Neither side looks for repeated rows.
"""

import argparse
import itertools
import logging
import os
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks.speed import apart


def with_prefray(model, data, folder):
    """Seconds with a cold cache and a warm one, and the most memory that no file backs."""
    from prefray import load_config
    from prefray.spec.run import prepare_run

    peak = 0

    def watch():
        nonlocal peak
        while True:
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    settings = {"output": "unused", "cache_dir": folder, "model": {"name": model}}
    config = load_config(settings, [f"data.train={data}"])
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        prepare_run(config)
        seconds.append(time.perf_counter() - started)
    return *seconds, peak


def with_trl(model, data, folder, processes):
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    args = DPOConfig(folder, dataset_num_proc=processes, use_cpu=True, bf16=False, report_to="none")
    prepare = DPOTrainer._prepare_dataset
    started = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = datasets.load_dataset("json", data_files=data, split="train", cache_dir=folder)
    if not isinstance(rows[0]["chosen"], str):  # TRL wants no text prompt beside whole chats.
        rows = rows.select_columns(["chosen", "rejected"])
    prepare(SimpleNamespace(_tokenizer=tokenizer), rows, tokenizer, args, "train")
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000])
    parser.add_argument("--no-trl", action="store_true")
    options = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    for source, count in itertools.product(options.data, options.rows):
        with tempfile.TemporaryDirectory() as folder:
            data, lines = f"{folder}/rows.jsonl", Path(source).read_bytes().splitlines()
            with Path(data).open("wb") as file:
                file.writelines(
                    line + b"\n" for line in itertools.islice(itertools.cycle(lines), count)
                )
            cold, warm, peak = apart(with_prefray, options.model, data, f"{folder}/prefray")
            line = f"{source}, {count:,} rows: prefray {cold:.1f} s"
            line += f", cached {warm:.1f} s, {peak / 2**20:.0f} MiB"
            if not options.no_trl:
                peer = min(
                    apart(with_trl, options.model, data, f"{folder}/trl{processes}", processes)
                    for processes in (None, os.cpu_count())
                )
                line += f"; TRL {peer:.1f} s; {peer / cold:.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
