"""Try three betas. Only the first run needs the reference. Arguments are overrides."""

import sys

import prefray

settings = ["output=runs/sweep", *sys.argv[1:]]
base = prefray.load_config("configs/quickstart.yaml", settings)
with prefray.connected():  # Starts Ray once for all three.
    for beta in (0.03, 0.1, 0.3):
        config = prefray.load_config(base, [f"loss.beta={beta}", f"output={base.output}/{beta}"])
        summary, _ = prefray.train(config)
        scored, accuracy = summary["setup"]["reference_pairs_to_score"], summary["eval"]["accuracy"]
        print(f"beta {beta}: accuracy {accuracy:.0%}; the reference scored {scored} pairs")
