"""Teach a small model to write kind reviews, in four stages. Arguments are overrides.

The data comes from templates. The demonstrations show the form of a review, kind or not, and the
pairs prefer the kind ones.
"""

import itertools
import json
import random
import sys
from pathlib import Path

import prefray

THINGS = ["film", "book", "hotel", "meal", "concert", "game", "park", "museum", "album", "shop"]
KINDS = ["new", "old", "small", "big", "local", "famous", "modern", "French", "Italian", "winter"]
KINDS += ["summer", "second", "last"]
GOOD = ["lovely", "wonderful", "delightful", "superb", "charming", "excellent", "brilliant"]
BAD = ["dreadful", "awful", "boring", "dull", "terrible", "dismal", "tedious"]

draw = random.Random(0)
prompts = [f"My verdict on the {kind} {thing}:" for kind, thing in itertools.product(KINDS, THINGS)]


def review(words: list[str]) -> str:
    return " It was {} and {}.".format(*draw.sample(words, 2))


files = {
    "demonstrations": [
        {"prompt": p, "completion": review(draw.choice([GOOD, BAD]))} for p in prompts
    ],
    "pairs": [{"prompt": p, "chosen": review(GOOD), "rejected": review(BAD)} for p in prompts],
    "prompts": [{"prompt": p} for p in prompts],
}
(folder := Path("runs/stages-data")).mkdir(parents=True, exist_ok=True)
for name, rows in files.items():
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

config = prefray.load_config(Path(__file__).with_suffix(".yaml"), sys.argv[1:])
with prefray.connected():
    summary, _ = prefray.train(config)
    start = prefray.evaluate(f"{config.output}/sft/config.yaml", model=config.model.name)
sft, reward, dpo, online = (stage["eval"] for stage in summary["stages"].values())
print("On held-out prompts:")
print(f"  sft:    loss from {start['loss']:.2f} to {sft['loss']:.2f}")
print(f"  reward: accuracy {reward['accuracy']:.0%}, where chance is 50%")
print(f"  dpo:    accuracy {dpo['accuracy']:.0%}, where chance is 50%")
print(f"  online: reward from {online['start_score']:.2f} to {online['score']:.2f}", end="")
print(f", with a win rate of {online['win_rate']:.0%} over the dpo stage")
