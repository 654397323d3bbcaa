"""TRL's DPOTrainer as an oracle. It gets the rows' text, and tokenises them itself."""

from datasets import Dataset
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer


class InOrder(DPOTrainer):
    def _get_train_sampler(self, *_, **__):
        return SequentialSampler(self.train_dataset)


def train_with_trl(model, rows, output, batch_size, **optimizer):
    """Train on the rows in their order, in fp32, and return the log of each update."""
    trainer = InOrder(
        model=AutoModelForCausalLM.from_pretrained(model),
        ref_model=AutoModelForCausalLM.from_pretrained(model),
        processing_class=AutoTokenizer.from_pretrained(model),
        train_dataset=Dataset.from_list(rows),
        args=DPOConfig(
            output_dir=output,
            per_device_train_batch_size=batch_size // 2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            lr_scheduler_type="cosine",
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **optimizer,
        ),
    )
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]
