"""TRL's DPOTrainer on prefray's token ids: the peer of the benchmarks and an oracle for tests."""

import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PrinterCallback,
    TrainerCallback,
)
from trl import DPOConfig, DPOTrainer


class Pretokenised(DPOTrainer):
    """Trains on the rows as they are, in their order."""

    def _prepare_dataset(self, dataset, *_, **__):
        return dataset

    def _get_train_sampler(self, *_, **__):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Log(TrainerCallback):
    def __init__(self):
        self.updates = []

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.updates.append({**logs, "time": time.perf_counter()})
            if len(self.updates) == 1:
                print("TRL has made update 1")


def train_with_trl(
    model, batches, *, micro_batch, bf16, attention="sdpa", export=None, method="full", **settings
):
    """Make one update from each batch of pairs, and return TRL's log of each update.

    Each batch is sorted by length, which changes no gradient and leaves the least padding.
    """
    rows = [
        {
            "prompt_ids": pair.prompt.tolist(),
            "chosen_ids": pair.chosen.ids.tolist(),
            "rejected_ids": pair.rejected.ids.tolist(),
        }
        for batch in batches
        for pair in sorted(batch, key=lambda p: len(p.prompt) + max(p.lengths))
    ]

    def load(dtype):
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        quantised = {"quantization_config": BitsAndBytesConfig(**nf4)} if method == "QLoRA" else {}
        return AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, attn_implementation=attention, **quantised
        )

    working = torch.bfloat16 if bf16 else torch.float32
    if method == "full":
        models = {"model": load(torch.float32), "ref_model": load(working)}
    else:
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        models = {"model": load(working), "peft_config": adapter}

    log = Log()
    with tempfile.TemporaryDirectory() as output:
        trainer = Pretokenised(
            **models,
            processing_class=AutoTokenizer.from_pretrained(model),
            train_dataset=Dataset.from_list(rows),
            callbacks=[log],
            args=DPOConfig(
                output_dir=output,
                per_device_train_batch_size=micro_batch,
                gradient_accumulation_steps=len(batches[0]) // micro_batch,
                max_steps=len(batches),
                max_length=None,
                bf16=bf16,
                use_cpu=not torch.cuda.is_available(),
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                **settings,
            ),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if export:
            trainer.save_model(str(export))
    return log.updates
