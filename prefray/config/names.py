"""The names of the settings, and the one that a wrong name is likely to mean."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel

from prefray.config.schema import Config

OTHER_NAMES = {
    "output": "output_dir out",
    "trackers": "report_to",
    "model.name": "model_name_or_path model_name base_model",
    "model.revision": "model_revision",
    "model.chat_template": "template chat_template_path",
    "model.precision": "bf16 fp16 dtype torch_dtype",
    "model.lora": "use_peft peft_config finetuning_type",
    "model.lora.rank": "r lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "target_modules lora_target_modules lora_target",
    "model.quantize": "load_in_4bit quantization_bit bnb_4bit_quant_type",
    "reference.name": "ref_model",
    "data.train": "dataset dataset_name train_dataset",
    "data.eval": "eval_dataset",
    "data.eval_share": "val_size",
    "data.max_length": "cutoff_len max_seq_length max_len",
    "loss.type": "loss_type pref_loss stage",
    "loss.beta": "pref_beta",
    "loss.epsilon": "label_smoothing dpo_label_smoothing",
    "loss.sft_weight": "rpo_alpha pref_ftx",
    "loss.desirable_weight": "kto_chosen_weight",
    "loss.undesirable_weight": "kto_rejected_weight",
    "train.batch_size": "bs batch per_device_train_batch_size gradient_accumulation_steps",
    "train.epochs": "num_train_epochs num_epochs",
    "train.max_steps": "steps",
    "train.learning_rate": "lr",
    "train.schedule": "lr_scheduler_type scheduler",
    "train.warmup": "warmup_ratio warmup_steps",
    "train.weight_decay": "wd",
    "eval.every": "eval_steps",
    "trainer.backend": "deepspeed",
    "trainer.recompute": "gradient_checkpointing activation_checkpointing",
    "trainer.compile": "torch_compile",
    "checkpoint.every": "save_steps",
    "checkpoint.keep": "save_total_limit",
}
"""What TRL and LLaMA-Factory call each setting, and its short forms."""


def suggestion(key: str) -> str:
    """The nearest setting, also when the name is right and the section wrong."""
    known, last = list(keys(Config)), key.split(".")[-1]
    renamed = [ours for ours, others in OTHER_NAMES.items() if last in others.split()]
    same_name = renamed or [name for name in known if name.split(".")[-1] == last]
    nearest = difflib.get_close_matches(key, same_name or known, 1, 0 if same_name else 0.6)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    yield from (prefix + name for name in section.model_fields)
    for name, below in sections(section):
        yield from keys(below, f"{prefix}{name}.")


def sections(section: type[BaseModel]) -> Iterator[tuple[str, type[BaseModel]]]:
    for name, field in section.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield name, kind


def flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted name."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
