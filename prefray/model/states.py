"""Read a model's hidden states at its middle layer, for the second opinion on labels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

MOST_FEATURES = 2048
"""A wider state is folded to this, by adding its parts, which bounds the cost of the probe."""


class StatesRead(Exception):
    """Ends a forward pass whose later layers nobody needs."""


class StateReader:
    """Puts each scored token's state beside its score."""

    def __init__(self, layer: nn.Module, stops: bool) -> None:
        """If it `stops` at the layer, the scores are 0."""
        self.layer, self.stops = layer, stops

    def __call__(self, forward: Callable[[], Tensor], tokens: Tensor, sources: Tensor) -> Tensor:
        """`sources` are the places among all `tokens` whose outputs `forward` scores."""
        found = []

        def note(_: nn.Module, __: Any, output: Any) -> None:
            hidden = (output if isinstance(output, Tensor) else output[0]).to(sources.device)
            found.append(features(hidden.reshape(tokens.numel(), -1)[sources].float()))
            if self.stops:
                raise StatesRead

        scores = torch.zeros(len(sources), device=sources.device)
        with self.layer.register_forward_hook(note), suppress(StatesRead):
            scores = forward()
        return torch.cat([scores[:, None], found[0]], dim=1)


def features(hidden: Tensor) -> Tensor:
    """Each token counts alike, though a few have states that are a thousand times the others'."""
    hidden = rms_norm(hidden, hidden.shape[1:]).nan_to_num(0)
    parts = -(-hidden.shape[1] // MOST_FEATURES)
    return pad(hidden, (0, -hidden.shape[1] % parts)).unflatten(1, (parts, -1)).sum(1)
