"""Ten updates in fp32, in prefray and in TRL, on the same token ids.

python -m benchmarks.parity FILE_OR_HUB_ID
"""

import argparse
import os
import tempfile

import prefray
from benchmarks.peer import train_with_trl
from prefray.spec.run import prepare_run

RATE = 5e-6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="pairs without ties or soft labels, which TRL cannot take")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    ours = []
    with tempfile.TemporaryDirectory() as output:
        config = prefray.load_config(
            {
                "output": output,
                "cache_dir": None,
                "model": {"name": options.model, "precision": "fp32"},
                "data": {"train": options.data},
                "train": {
                    "batch_size": 4,
                    "max_steps": 10,
                    "learning_rate": RATE,
                    "schedule": "linear",
                    "warmup": 0,
                },
            }
        )
        prefray.train(config, callbacks=[ours.append])
    spec = prepare_run(config)
    batches = [spec.train.take(batch) for batch in spec.order]
    theirs = train_with_trl(
        options.model,
        batches,
        micro_batch=1,
        bf16=False,
        learning_rate=RATE,
        gradient_checkpointing=False,
    )

    print("update  loss: prefray, TRL    gradient norm: prefray, TRL")
    updates = list(zip(ours, theirs, strict=True))
    for a, b in updates:
        print(
            f"{a['step']:6}  {a['loss']:.6f}  {b['loss']:.6f}"
            f"    {a['grad_norm']:.4f}  {b['grad_norm']:.4f}"
        )
    loss = max(abs(a["loss"] - b["loss"]) for a, b in updates)
    norm = max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in updates)
    print(f"Largest difference: {loss:.1e} in loss, {norm:.1e} (relative) in gradient norm")


if __name__ == "__main__":
    main()
