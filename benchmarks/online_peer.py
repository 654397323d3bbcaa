"""The last OnlineDPOTrainer that TRL shipped, in 1.20: the peer of benchmarks/online_speed.py."""

import tempfile
import time

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
)
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def train_online_with_trl(options, prompts, *, bf16, attention, **settings):
    """The time at the end of each update, and the mean tokens in a reply."""
    half = (
        torch.bfloat16
        if torch.cpu._is_avx512_bf16_supported() or torch.cuda.is_available()
        else None
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    classifier = AutoModelForSequenceClassification.from_pretrained(options.judge, dtype=half)
    reader = AutoTokenizer.from_pretrained(options.judge)
    label, lengths = classifier.config.label2id[options.label], []

    # TRL's own path for a reward model reads the first label only, and adds no special tokens.
    @torch.inference_mode()
    def reward(prompts, completions, completion_ids, **_):
        ends = tokenizer.eos_token_id
        lengths.extend(ids.index(ends) + 1 if ends in ids else len(ids) for ids in completion_ids)
        texts = [prompt + reply for prompt, reply in zip(prompts, completions, strict=True)]
        inputs = reader(texts, padding=True, return_tensors="pt").to(trainer.accelerator.device)
        return classifier(**inputs).logits.float().softmax(1)[:, label].tolist()

    def load(dtype):
        return AutoModelForCausalLM.from_pretrained(
            options.model, dtype=dtype, attn_implementation=attention
        )

    clock = Clock()
    with tempfile.TemporaryDirectory() as output:
        trainer = OnlineDPOTrainer(
            model=load(torch.float32),
            ref_model=load(half),
            reward_funcs=reward,
            processing_class=tokenizer,
            train_dataset=Dataset.from_list(prompts),
            callbacks=[clock],
            args=OnlineDPOConfig(
                output_dir=output,
                per_device_train_batch_size=options.batch,
                max_steps=options.warmup + options.updates,
                max_new_tokens=options.tokens,
                temperature=1.0,
                learning_rate=1e-6,
                gradient_checkpointing=False,
                bf16=bf16,
                use_cpu=not torch.cuda.is_available(),
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                **settings,
            ),
        )
        classifier.to(trainer.accelerator.device)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return clock.times, sum(lengths) / len(lengths)
