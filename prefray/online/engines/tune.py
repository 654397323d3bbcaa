"""Make a bf16 model that only infers faster on a CPU, without changing what it computes."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

USUAL_ROWS = 64


@torch.no_grad()
def tune(model: PreTrainedModel) -> None:
    """Call again whenever the weights change.

    oneDNN lays out a weight anew for every product, which for a few rows takes a third of the
    time. Here that is done once, for the price of a second copy.
    """
    if model.device.type != "cpu":
        return
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    for module in model.modules():
        if type(module) is NewGELUActivation:  # The same formula, in one pass where it takes eight.
            module.forward = nn.GELU("tanh").forward
        elif type(module) in (nn.Linear, Conv1D) and module.weight.dtype == torch.bfloat16:
            weight = module.weight if type(module) is nn.Linear else module.weight.T.contiguous()
            laid_out = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
            module.forward = partial(product, laid_out, module.bias)


def product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
