"""Load a causal language model as a reward model, in transformers' sequence-classification form."""

import copy
from typing import Any

import torch
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from prefray.errors import PrefrayError

HEAD_WEIGHT = "score.weight"
ENDS_WITH_EOS = "reward_after_eos"
"""In config.json, it tells a judge that raw text ends with an EOS, as it did in training."""


def with_reward_head(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    """A batch is scored at its last tokens that are not padding, so both must know the padding."""
    config.num_labels = 1
    config.pad_token_id = tokenizer.pad_token_id if tokenizer.pad_token else tokenizer.eos_token_id
    setattr(config, ENDS_WITH_EOS, True)
    return config


def reward_class(name: str, config: PreTrainedConfig, has_more_parts: bool) -> Any:
    if has_more_parts:
        raise PrefrayError(
            f"a reward model starts from a whole text model, and {name} is multimodal or has an"
            " adapter. For an adapter, export it with model.lora.merge=true and start from that"
        )
    if config.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(copy.deepcopy(config))
        if HEAD_WEIGHT in model.state_dict():
            return AutoModelForSequenceClassification
    raise PrefrayError(
        f"transformers has no causal reward model of {name}'s kind, {config.model_type}"
    )


@torch.no_grad()
def start_head(model: PreTrainedModel) -> None:
    """transformers' own start, but the same in every process and in every precision."""
    weight = model.get_parameter(HEAD_WEIGHT)
    drawn = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight.copy_((0.02 * drawn).bfloat16())
