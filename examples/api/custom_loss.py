"""Train with a loss of your own. Arguments are overrides, as for `prefray train`."""

import sys

import prefray


def squared_hinge(pair: prefray.Comparison):
    return (1 - pair.margin).relu() ** 2


settings = ["output=runs/hinge", "loss={beta: 0.1}"]
config = prefray.load_config("configs/quickstart.yaml", [*settings, *sys.argv[1:]])
summary, model_path = prefray.train(config, loss=squared_hinge)
print(f"{summary['steps']} updates; the model is in {model_path}")
