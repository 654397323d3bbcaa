"""Stop once the held-out loss is low enough, or stops falling. Arguments are overrides."""

import sys

import prefray

losses = []


def good_enough(metrics: dict) -> bool:
    if "eval/loss" not in metrics:
        return False
    losses.append(metrics["eval/loss"])
    return losses[-1] < 0.5 or losses[-1] > min(losses)


settings = ["output=runs/early", "train.epochs=20", "loss={beta: 0.1}", "eval.every=2"]
config = prefray.load_config("configs/quickstart.yaml", [*settings, *sys.argv[1:]])
summary, _ = prefray.train(config, callbacks=[good_enough])
print(f"Stopped after {summary['steps']} updates, at a loss of {summary['eval']['loss']:.3f}")
