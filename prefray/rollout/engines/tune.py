"""Make a bf16 model that only infers faster on a CPU, without changing what it computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

USUAL_ROWS = 64
WIDE = "prefray_wide"


@torch.no_grad()
def tune(model: PreTrainedModel, trained_only: bool = False) -> None:
    """Call again whenever the weights change.

    oneDNN lays out a weight anew for every product, which for a few rows takes a third of the
    time. Here that is done once, for the price of a second copy.
    """
    if model.device.type != "cpu":
        return
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and module.weight.dtype == torch.bfloat16:
            if trained_only and not module.weight.requires_grad:
                continue
            weight = module.weight if type(module) is nn.Linear else module.weight.T.contiguous()
            laid_out = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
            module.forward = partial(product, laid_out, module.bias)


def product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@torch.inference_mode()
def widen_attention(model: PreTrainedModel, trial: Callable[[], object]) -> None:
    """For one query, a CPU attends up to three times as fast in fp32 as in bf16.

    The keys and values are then kept in fp32, unless the model's code fails `trial` with them.
    """
    own = model.config._attn_implementation
    if (model.device.type, model.dtype, own) == ("cpu", torch.bfloat16, "sdpa"):
        try:
            model.set_attn_implementation(WIDE)
            trial()
        except Exception:
            model.set_attn_implementation(own)


def wide_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, None]:
    attend = AttentionInterface()["sdpa"]
    output, _ = attend(module, query.to(key.dtype), key, value, *args, **options)
    return output.to(query.dtype), None


AttentionInterface.register(WIDE, wide_attention)
AttentionMaskInterface.register(WIDE, AttentionMaskInterface()["sdpa"])
