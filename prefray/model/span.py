"""Lay a frozen model that is too large for one GPU across several, layer by layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from prefray.model.pack import Segments
from prefray.model.score import decoder_layers


def span(model: PreTrainedModel, devices: Sequence[torch.device]) -> None:
    """The first device has the embeddings and the head, so input and output are where they were.

    accelerate's `dispatch_model` binds its hooks to the model itself, and the fast path calls a
    view of it.
    """
    layers = decoder_layers(model) if len(devices) > 1 else []
    homes = {layer: devices[n * len(devices) // len(layers)] for n, layer in enumerate(layers)}
    places = {part: home for layer, home in homes.items() for part in layer.modules()}
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data.to(places.get(module, devices[0]))
    for layer, home in homes.items():
        layer.register_forward_pre_hook(partial(bring, home), with_kwargs=True)
    if layers:
        layers[-1].register_forward_hook(lambda _, __, output: moved(output, devices[0]))


def bring(device: torch.device, _: nn.Module, *arguments: Any) -> Any:
    return moved(arguments, device)


def moved(values: Any, device: torch.device) -> Any:
    return tree_map_only((Tensor, Segments), lambda value: value.to(device), values)
