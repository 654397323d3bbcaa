"""LayerNorm with exact gradients on a CPU.

In bf16, torch's CPU kernel sums the gradients of the weight and the bias over the tokens in bf16.
They are then off by 2% at 2,000 tokens, and by a third at 8,000.
"""

from functools import partial

from torch import Tensor, nn
from torch.nn.functional import layer_norm


def widen_layer_norms(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.LayerNorm) and type(module).forward is nn.LayerNorm.forward:
            module.forward = partial(in_fp32, module)  # type: ignore[method-assign]


def in_fp32(norm: nn.LayerNorm, hidden: Tensor) -> Tensor:
    weight, bias = (None if part is None else part.float() for part in (norm.weight, norm.bias))
    return layer_norm(hidden.float(), norm.normalized_shape, weight, bias, norm.eps).type_as(hidden)
