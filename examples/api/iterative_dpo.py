"""Iterative DPO: generate, judge, train, make the result the reference. Arguments are overrides."""

import json
import sys
import time
from pathlib import Path

import prefray


def brevity(prompts: list[str], replies: list[str]) -> list[float]:
    return [-len(reply) for reply in replies]


output = time.strftime("output=runs/iterative-%Y%m%d-%H%M%S")
settings = [output, "online.max_new_tokens=48", "loss={type: dpo}"]
config = prefray.load_config("configs/quickstart.yaml", [*settings, *sys.argv[1:]])
prompts = [json.loads(line) for line in Path(config.data.train[0].path).read_text().splitlines()]
size = config.train.batch_size

with (
    prefray.Trainer(config) as trainer,
    prefray.Reference(config) as reference,
    prefray.Generator(config) as generator,
    prefray.Judge(config, judge=brevity) as judge,
):
    for number in range(3):
        replies = generator.generate(prompts[number::3])
        pairs = trainer.tokenise(judge.prefer(replies))
        for start in range(0, len(pairs), size):
            batch = pairs[start : start + size]
            metrics = trainer.step(batch, reference.score(batch))
            print(f"round {number}, pair {start}: loss {metrics['loss']:.4f}")
        trainer.export(folder := f"{config.output}/round-{number}")
        reference.load(folder)
        generator.follow(trainer)
