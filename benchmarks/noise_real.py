"""Audit a file of real labels with a tiny model that learns its words from that file.

python -m benchmarks.noise_real FILE.jsonl WORK [key=value ...]
"""

import json
import sys
from pathlib import Path

import prefray
from benchmarks.noise import warm_actors
from benchmarks.noise_tasks import save_tiny_model
from prefray.cluster.connect import connected


def main() -> None:
    file, work = (Path(name).absolute() for name in sys.argv[1:3])
    rows = (json.loads(line) for line in file.read_text().split("\n") if line)
    texts = (text for row in rows for text in row.values() if isinstance(text, str))
    save_tiny_model(work / "model", texts, width=32, spread=0.02, seed=0)
    settings = {
        "output": work / "audit",
        "model": {"name": work / "model", "precision": "fp32"},
        "data": {"train": file, "max_length": 384},
        "train": {"learning_rate": 1e-3},
    }
    with connected(), warm_actors():
        prefray.audit(prefray.load_config(settings, sys.argv[3:]))


if __name__ == "__main__":
    main()
