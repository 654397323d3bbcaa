"""Save on a layer's feed-forward part, which takes each token by itself.

In the last layer it leaves out the tokens that predict nothing. For long rows it takes the tokens
in parts, since its inner width is most of a layer's memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

PARTS = 8
"""A fixed number, so that compiled code serves every length."""


class FeedForward:
    """Takes the place of the forward of a layer's `mlp`. It changes nothing outside a pack."""

    def __init__(self, layer: nn.Module, is_last: bool) -> None:
        mlp = layer.get_submodule("mlp")
        self.layer_forward, self.mlp_forward = layer.forward, mlp.forward
        self.is_last, self.in_parts = is_last, False
        self.sources: Tensor | None = None
        """While the layer works on a pack: the tokens whose final states are used."""
        layer.forward, mlp.forward = self.through_layer, self.through_mlp

    def through_layer(self, *args: Any, **kwargs: Any) -> Any:
        self.sources = kwargs["segments"].used if "segments" in kwargs else None
        try:
            return self.layer_forward(*args, **kwargs)
        finally:
            self.sources = None

    def through_mlp(self, *args: Any, **kwargs: Any) -> Any:
        if self.sources is None or kwargs or len(args) != 1 or args[0].ndim != 3:
            return self.mlp_forward(*args, **kwargs)
        hidden = args[0].index_select(1, self.sources) if self.is_last else args[0]
        output = by_parts(self.mlp_forward, hidden) if self.in_parts else self.mlp_forward(hidden)
        if not self.is_last:
            return output
        whole = first(output).new_zeros(args[0].shape).index_copy(1, self.sources, first(output))
        return like(output, whole)


def by_parts(forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    if hidden.shape[1] < 2 * PARTS:
        return forward(hidden)
    outputs = [
        checkpoint(forward, part, use_reentrant=False, preserve_rng_state=False)
        for part in hidden.tensor_split(PARTS, dim=1)
    ]
    return like(outputs[0], torch.cat([first(output) for output in outputs], dim=1))


def first(output: Any) -> Tensor:
    """Some mixtures of experts also return their router's scores, which no layer reads."""
    return output if isinstance(output, Tensor) else output[0]


def like(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])
