"""Train online against a judge of your own. Arguments are overrides."""

import sys

import prefray


def brevity(prompts: list[str], replies: list[str]) -> list[float]:
    return [-len(reply) for reply in replies]


settings = ["output=runs/judged", "online.max_new_tokens=48", "train.max_steps=4"]
config = prefray.load_config("configs/quickstart.yaml", [*settings, *sys.argv[1:]])
prefray.train(config, judge=brevity, callbacks=[lambda line: print(line["online/score"])])
