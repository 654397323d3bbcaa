"""Do an audit's suspects fall where people disagree with each other?

python -m benchmarks.noise_votes VOTES.jsonl WORK [key=value ...]

A vote's margin is held out from all votes on its prompt, so the others are an independent check.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import prefray
from benchmarks.noise import auroc


def main():
    settings = {
        "output": sys.argv[2],
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": sys.argv[1], "max_length": 256, "max_skipped": 0.5},
    }
    prefray.audit(prefray.load_config(settings, sys.argv[3:]))
    votes = defaultdict(list)
    for line in map(json.loads, Path(sys.argv[2], "suspects.jsonl").read_bytes().splitlines()):
        if line["label"] > 0.5 and line["margin"] is not None:
            votes[line["prompt"], *sorted([line["chosen"], line["rejected"]])].append(line)
    checked = sorted(
        (line["margin"], any(other["chosen"] != line["chosen"] for other in own))
        for own in votes.values()
        for line in own
        if len(own) > 1
    )
    disputed = np.array([is_disputed for _, is_disputed in checked])
    against = np.array([margin < 0 for margin, _ in checked])
    print(f"{len(checked)} votes are on pairs with several, and {disputed.sum()} are contradicted")
    print(f"That is {disputed[against].mean():.0%} of the {against.sum()} that the probe disagrees")
    print(
        f"with, and {disputed[~against].mean():.0%} of the rest: an AUROC of {auroc(disputed):.2f}"
    )


if __name__ == "__main__":
    main()
