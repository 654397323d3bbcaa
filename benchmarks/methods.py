"""SFT, KTO, ORPO and a reward model: examples a second in prefray and in tuned TRL.

    python -m benchmarks.methods PAIRS.jsonl [--only sft kto]

Both sides get the same text in the same batches, and the first update is not timed. TRL runs with
each of its likely settings, and its best counts.
"""

import argparse
import itertools
import tempfile
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
)
from trl import KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import prefray
from benchmarks.peer import Log
from benchmarks.speed import ON_GPU, apart, prepare_environment, run_prefray
from prefray.data.text import row_of
from prefray.model.load import fastest_precision
from prefray.spec.run import prepare_run

TRAINERS = {
    "sft": (SFTTrainer, SFTConfig),
    "kto": (KTOTrainer, KTOConfig),
    "orpo": (ORPOTrainer, ORPOConfig),
    "reward": (RewardTrainer, RewardConfig),
}
SIZES = (4, 8, 16, 32) if ON_GPU else (1, 2)
"""Of micro-batches. KTO needs two examples in each, so its own are twice these."""


def rows_for(method, options):
    """Each batch is sorted by length, which leaves TRL the least padding."""
    settings = {"output": "unused", "model": {"name": options.model}, "cache_dir": None}
    spec = prepare_run(
        prefray.load_config(settings, [f"data.train={options.data}", "data.eval_share=null"])
    )
    order = spec.order.mixture.epoch(0)[: options.batch * (1 + options.updates)]
    rows = [row_of(spec.train, index) for index in order]
    if method in ("sft", "kto"):
        ups = [method == "sft" or n % 2 == 0 for n in range(len(rows))]
        rows = [
            {"prompt": row["prompt"], "completion": row["chosen" if up else "rejected"]}
            | ({"label": up} if method == "kto" else {})
            for row, up in zip(rows, ups, strict=True)
        ]

    def length(row):
        return len(row["prompt"]) + max(len(str(v)) for k, v in row.items() if k != "prompt")

    batches = itertools.batched(rows, options.batch)
    return [row for batch in batches for row in sorted(batch, key=length)]


def with_prefray(method, rows, options):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"output": folder, "cache_dir": None, "model": {"name": options.model}}
        own = (
            ["model.head=reward", "loss.type=dpo"]
            if method == "reward"
            else [f"loss.type={method}"]
        )
        own += [f"train.batch_size={options.batch}", "data.shuffle=false", "data.eval_share=null"]
        times = run_prefray(prefray.load_config(settings, own), train_data=rows)
    return options.batch * options.updates / (times[-1] - times[0])


@patch.object(Dataset, "shuffle", lambda rows, **_: rows)
def with_trl(method, rows, options, size, packing):
    base, config = TRAINERS[method]

    class InOrder(base):
        def _get_train_sampler(self, *_, **__):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    bf16, log = fastest_precision() == "bf16", Log()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    auto, own = AutoModelForCausalLM, {}
    if method == "reward":
        auto, own = AutoModelForSequenceClassification, {"num_labels": 1}
    models = {"model": auto.from_pretrained(options.model, dtype=torch.float32, **own)}
    if method == "kto":
        dtype = torch.bfloat16 if bf16 else torch.float32
        models["ref_model"] = auto.from_pretrained(options.model, dtype=dtype)
    with tempfile.TemporaryDirectory() as output:
        arguments = config(
            output_dir=output,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=1 if packing else options.batch // size,
            num_train_epochs=1,
            bf16=bf16,
            use_cpu=not ON_GPU,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **({"packing": True, "max_length": 1024} if packing else {}),
        )
        data = Dataset.from_list(rows)
        trainer = InOrder(**models, args=arguments, processing_class=tokenizer, train_dataset=data)
        trainer.add_callback(log)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    first, last = log.updates[0], log.updates[-1]
    examples = options.batch * options.updates
    if packing:  # Its batches are not those of the others, so it goes by tokens.
        texts = [row["prompt"] + row["completion"] for row in rows[options.batch :]]
        timed = sum(len(ids) + 1 for ids in tokenizer(texts).input_ids)
        examples *= (last["num_tokens"] - first["num_tokens"]) / timed
    return examples / (last["time"] - first["time"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="pairs of plain strings or transcripts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--batch", type=int, default=64 if ON_GPU else 8)
    parser.add_argument("--updates", type=int, default=3, help="timed updates")
    options = parser.parse_args()
    prepare_environment()
    for method in options.only:
        rows = rows_for(method, options)
        trials = [(size * (1 + (method == "kto")), False) for size in SIZES]
        trials += [(SIZES[0], True)] * (method == "sft")
        peers = {trial: apart(with_trl, method, rows, options, *trial) for trial in trials}
        ours, best = apart(with_prefray, method, rows, options), max(peers.values())
        shown = ", ".join(
            f"{size}{' packed' * packs}: {peers[size, packs]:.3f}" for size, packs in peers
        )
        print(
            f"{method}: prefray {ours:.3f}, {ours / best:.2f}x; TRL by micro-batch {shown}",
            flush=True,
        )


if __name__ == "__main__":
    main()
