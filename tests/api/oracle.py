"""TRL's trainers as oracles. They get the rows' text, and tokenise them themselves."""

from unittest.mock import patch

from datasets import Dataset
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import (
    DPOConfig,
    DPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)

TRAINERS = {
    "dpo": (DPOTrainer, DPOConfig),
    "kto": (KTOTrainer, KTOConfig),
    "sft": (SFTTrainer, SFTConfig),
    "reward": (RewardTrainer, RewardConfig),
}


@patch.object(Dataset, "shuffle", lambda rows, **_: rows)  # KTOTrainer would.
def train_with_trl(model, rows, output, batch_size, kind="dpo", **settings):
    """Train on the rows in their order, in fp32, and return the log of each update."""
    base, config = TRAINERS[kind]

    class InOrder(base):
        def _get_train_sampler(self, *_, **__):
            return SequentialSampler(self.train_dataset)

    auto = AutoModelForSequenceClassification if kind == "reward" else AutoModelForCausalLM
    reference = {"ref_model": auto.from_pretrained(model)} if kind in ("dpo", "kto") else {}
    parts = 1 if kind == "kto" else 2  # KTO estimates its KL within a micro-batch.
    trainer = InOrder(
        model=auto.from_pretrained(model),
        processing_class=AutoTokenizer.from_pretrained(model),
        train_dataset=Dataset.from_list(rows),
        args=config(
            output_dir=output,
            per_device_train_batch_size=batch_size // parts,
            gradient_accumulation_steps=parts,
            num_train_epochs=1,
            lr_scheduler_type="cosine",
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **settings,
        ),
        **reference,
    )
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]
