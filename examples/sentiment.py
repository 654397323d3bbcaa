"""Controlled sentiment: a model learns to continue the openings of film reviews with praise.

    python examples/sentiment.py REVIEWS [...] [--runs dpo ipo] [--set train.max_steps=20]

REVIEWS are text files with a review on each line, such as Pang and Lee's rt-polarity.pos and .neg.
It trains once for each run, prints how each model does on unseen openings, and plots the judge's
score against the KL to the starting model. Run it from the repository's root.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import prefray

RUNS = {
    "dpo": [],
    "cdpo": ["loss.type=cdpo", "loss.epsilon=0.1"],
    "ipo": ["loss.type=ipo"],
    "dpo-vllm": ["online.engine=vllm"],
}
OPENING_WORDS = 4
READER = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""Says how well the text reads. It has no part in training."""
WINDOW = 5


def openings(files):
    lines = (line for file in files for line in file.read_text(errors="replace").splitlines())
    starts = (line.split()[:OPENING_WORDS] for line in lines)
    found = {" ".join(words) for words in starts if words and all(map(str.isalpha, words))}
    return [{"prompt": prompt} for prompt in sorted(found)]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@torch.inference_mode()
def readability(samples, side, reader, tokenizer):
    """The reader's perplexity on the replies, and the share of distinct pairs of words in them."""
    surprise, count, pairs = 0.0, 0, []
    for sample in samples:
        prompt, reply = sample["prompt"], sample["replies"][side]
        ids = tokenizer(prompt + reply, return_tensors="pt").input_ids
        start = len(tokenizer(prompt).input_ids)
        logits = reader(ids).logits[0, start - 1 : -1].float()
        surprise += torch.nn.functional.cross_entropy(
            logits, ids[0, start:], reduction="sum"
        ).item()
        count += len(logits)
        pairs += zip(reply.split(), reply.split()[1:], strict=False)
    return (
        f"perplexity {math.exp(surprise / count):.0f}, distinct {len(set(pairs)) / len(pairs):.0%}"
    )


def describe(name, folder, *reader):
    found = json.loads((folder / "summary.json").read_text())["eval"]
    samples = [line for line in lines_of(folder / "samples.jsonl") if line["kind"] == "eval"]
    samples = [line for line in samples if line["step"] == samples[-1]["step"]]
    kl = np.mean([line["online/kl"] for line in lines_of(folder / "metrics.jsonl")[-WINDOW:]])
    print(
        f"\n{name}: wins {found['win_rate']:.1%} ({found['win_rate_low']:.1%} to"
        f" {found['win_rate_high']:.1%}) of {found['prompts']} prompts; score"
        f" {found['start_score']:.2f} -> {found['score']:.2f}; KL {kl:.1f}"
    )
    print(f"  before: {readability(samples, 1, *reader)}")
    print(f"  after:  {readability(samples, 0, *reader)}")
    for sample in samples[:3]:
        print(f"  [{sample['prompt']}] {sample['replies'][1]!r} -> {sample['replies'][0]!r}")


def plot(folders, path):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, folder in folders.items():
        lines = lines_of(folder / "metrics.jsonl")
        points = np.array([(line["online/kl"], line["online/score"]) for line in lines])
        means = [points[at : at + WINDOW].mean(0) for at in range(0, len(points), WINDOW)]
        axes.plot(*np.transpose(means), marker="o", markersize=4, label=name)
    axes.set(
        xlabel="KL to the starting model (nats a reply)", ylabel="Chance of positive sentiment"
    )
    axes.legend(title=f"Means of {WINDOW} updates")
    figure.savefig(path)
    print(f"\nThe plot is in {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", nargs="+", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["dpo", "cdpo", "ipo"])
    parser.add_argument("--output", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    prompts = openings(options.reviews)
    folders = {name: options.output / name for name in options.runs}
    for name, folder in folders.items():
        overrides = [f"output={folder}", *RUNS[name], *options.set]
        prefray.train(prefray.load_config("examples/sentiment.yaml", overrides), train_data=prompts)
    reader = AutoModelForCausalLM.from_pretrained(READER), AutoTokenizer.from_pretrained(READER)
    for name, folder in folders.items():
        describe(name, folder, *reader)
    plot(folders, options.output / "score-against-kl.svg")


if __name__ == "__main__":
    main()
