"""Audit the labels, then train on the audit's soft labels. Arguments are overrides."""

import sys

import prefray

settings = ["output=runs/audited", "loss={type: auto}", *sys.argv[1:]]
base = prefray.load_config("configs/quickstart.yaml", settings)
with prefray.connected():
    found = prefray.audit(prefray.load_config(base, [f"output={base.output}/audit"]))
    print(f"{found['audit']['suspects']} labels are more likely wrong than right")
    overrides = [f"output={base.output}/train"]
    if found["noise"]["determined"]:  # Otherwise there was too little evidence to soften them by.
        overrides += [f"data.train={base.output}/audit/soft_labels.jsonl"]
    config = prefray.load_config(base, overrides)
    summary, _ = prefray.train(config)
    print(f"Trained on {config.data.train[0].path}: accuracy {summary['eval']['accuracy']:.0%}")
