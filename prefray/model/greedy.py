"""A few replies from a model that is being trained, to show what it has learned."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from prefray.data.groups import Ids
from prefray.model import attention


@torch.no_grad()
def greedy_replies(
    model: PreTrainedModel,
    prompts: Sequence[Ids],
    tokens: int,
    stops: Sequence[int],
    seconds: float | None,
) -> list[Ids]:
    """Each ends with its stop, unless it was cut at `tokens` or after `seconds`."""
    if len(prompts) > 1 and model.config._attn_implementation != attention.NAME:
        # A model that takes no pack may take no padding either.
        each = seconds and seconds / len(prompts)
        return [greedy_replies(model, [prompt], tokens, stops, each)[0] for prompt in prompts]
    rows = [torch.tensor(prompt, dtype=torch.long, device=model.device) for prompt in prompts]
    padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    before = model.config._attn_implementation, model.generation_config
    try:
        if before[0] == attention.NAME:
            model.set_attn_implementation("eager")
        # The model's own settings may ask for sampling or for penalties.
        model.generation_config = GenerationConfig(eos_token_id=list(stops), pad_token_id=stops[0])
        with torch.compiler.set_stance("force_eager"):
            written = model.generate(
                padded.clamp(min=0),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=tokens,
                max_time=seconds,
            )
    finally:
        if before[0] == attention.NAME:
            model.set_attn_implementation(attention.NAME)
        model.generation_config = before[1]
    replies = written[:, padded.shape[1] :].int().cpu().numpy()
    ends = np.isin(replies, stops)
    return [
        reply[: end.argmax() + 1] if end.any() else reply
        for reply, end in zip(replies, ends, strict=True)
    ]
