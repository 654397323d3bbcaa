"""Round merged LoRA weights to bf16 without losing the adapter."""

import zlib

import torch
from torch import Tensor

from prefray.model.export import Weights

STEP = 1 << 16
"""bf16 is the upper half of an fp32's bits."""


def dithered(weights: Weights, dtype: torch.dtype) -> Weights:
    """Round each entry up or down, with the chances that keep its mean.

    The base is exact in bf16, so rounding to the nearest would undo any small change to it. The
    draws go by the name alone, so the same weights always round the same way.
    """
    if dtype != torch.bfloat16:
        return weights
    return {
        name: rounded(weight, zlib.crc32(name.encode())) if is_wide_matrix(weight) else weight
        for name, weight in weights.items()
    }


def is_wide_matrix(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.dtype == torch.float32


def rounded(matrix: Tensor, seed: int) -> Tensor:
    # A number for each row plus one for each column is random enough, and far cheaper.
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (
        torch.randint(STEP, [size], generator=generator, dtype=torch.int32).to(matrix.device)
        for size in matrix.shape
    )
    bits = matrix.detach().view(torch.int32) + ((rows[:, None] + columns) & (STEP - 1))
    return (bits & -STEP).view(torch.float32).bfloat16()
