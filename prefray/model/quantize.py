"""QLoRA: hold the frozen matrices of a model's layers in four bits, with bitsandbytes' NF4."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

BLOCK = 64
BYTES_A_WEIGHT = 0.5 + 4 / BLOCK


class Nf4Linear(nn.Module):
    """A frozen linear layer. Its matrix is a buffer, so no back end shards, casts or saves it.

    bitsandbytes' own layer keeps its scales beside a parameter, which FSDP2 and ZeRO-3 then lose.
    """

    in_features: int
    out_features: int
    codes: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear | Conv1D, device: torch.device, dtype: torch.dtype) -> None:
        """`device` does the work, and the result is on the CPU."""
        super().__init__()
        self.is_transposed, self.dtype, self.bias = isinstance(layer, Conv1D), dtype, layer.bias
        matrix = layer.weight.detach().to(device, torch.float32)
        matrix = matrix.T.contiguous() if self.is_transposed else matrix
        self.out_features, self.in_features = matrix.shape
        codes, scales = torch.ops.bitsandbytes.quantize_4bit(matrix, BLOCK, "nf4", torch.uint8)
        self.register_buffer("codes", codes.cpu(), persistent=False)
        # As integers, since casting a model to bf16 would round them.
        self.register_buffer("scales", scales.view(torch.int32).cpu(), persistent=False)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        shape, scales = [self.out_features, self.in_features], self.scales.view(torch.float32)
        return torch.ops.bitsandbytes.dequantize_4bit(
            self.codes, scales, BLOCK, "nf4", shape, dtype
        )

    @property
    def weight(self) -> Tensor:
        """For model code that looks at it."""
        return self.matrix(self.dtype).T if self.is_transposed else self.matrix(self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = Nf4Product.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias

    def dequantised(self, bias: Tensor | None) -> nn.Module:
        """The plain layer that it equals, in fp32, with this whole bias."""
        plain, matrix = nn.Module(), self.matrix(torch.float32)
        plain.weight = nn.Parameter(matrix.T.contiguous() if self.is_transposed else matrix, False)
        plain.register_parameter(
            "bias", None if bias is None else nn.Parameter(bias.float(), False)
        )
        return plain


class Nf4Product(torch.autograd.Function):
    """Dequantises again going backward, so that the whole matrix is never kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.layer = layer
        return linear(inputs, layer.matrix(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.matrix(grad.dtype), None


def quantisable(model: PreTrainedModel) -> dict[str, Any]:
    """The frozen linear layers inside the model's layers, by path. As in transformers, the
    embeddings, the head and the experts of a mixture stay as they are."""
    return {
        name: part
        for path, layer in model.named_modules()
        if isinstance(layer, GradientCheckpointingLayer)
        for name, part in layer.named_modules(prefix=path)
        if type(part) in (nn.Linear, Conv1D) and not part.get_parameter("weight").requires_grad
    }


def quantise(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Call once any adapter is there and the rest is frozen."""
    import bitsandbytes  # noqa: F401 (this registers its operators)

    for path, layer in quantisable(model).items():
        model.set_submodule(path, Nf4Linear(layer, device, dtype))
