"""A model's weights as a plain model names them, a layer at a time, with any adapter merged."""

import copy
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from prefray.errors import explained
from prefray.model.export import Weights
from prefray.model.lora import is_adapted
from prefray.model.quantize import Nf4Linear
from prefray.model.towers import is_within

type Fetch = Callable[[str], Tensor]
"""Gives the whole of a parameter, by its name in the model."""


def plain_weights(
    model: PreTrainedModel, fetch: Fetch | None = None, wanted: Callable[[str], bool] = bool
) -> Iterator[Weights]:
    """Those whose names are `wanted`. A tied weight comes once, unless the adapter `unties` it."""
    names = {weight: name for name, weight in model.named_parameters()}
    layers = [p for p, m in model.named_modules() if isinstance(m, GradientCheckpointingLayer)]
    repeats, seen = unties(model), set[Tensor]()

    def whole(weight: nn.Parameter) -> Tensor:
        return (fetch or model.get_parameter)(names[weight]).detach()

    def walk(module: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
        if is_adapted(model) and is_wrapper(module):
            if wanted(path):
                yield from merged(module, whole).state_dict(prefix=f"{path}.").items()
            return
        if isinstance(module, Nf4Linear):
            if wanted(path):
                yield from plain_copy(module, whole).state_dict(prefix=f"{path}.").items()
            return
        for name, weight in module.named_parameters(path, recurse=False):
            if wanted(name) and (repeats or weight not in seen):
                yield name, whole(weight).clone() if weight in seen else whole(weight)
                seen.add(weight)
        for name, buffer in module.named_buffers(path, recurse=False):
            if wanted(name) and name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer
        for name, child in module.named_children():
            yield from walk(child, f"{path}.{name}".lstrip("."))

    def owner(item: tuple[str, Tensor]) -> str:
        return next((layer for layer in layers if is_within(item[0], [layer])), item[0])

    return (dict(group) for _, group in groupby(walk(model, ""), owner))


def is_wrapper(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer  # Slow to import.
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def unties(model: PreTrainedModel) -> bool:
    """Whether an adapter makes the head differ from the embeddings that it is tied to."""
    if not (is_adapted(model) and is_tied(model)):
        return False
    return is_wrapper(model.get_input_embeddings()) or is_wrapper(model.get_output_embeddings())


def is_tied(model: PreTrainedModel) -> bool:
    return getattr(model.config, "tie_word_embeddings", False)


def plain_copy(module: nn.Module, whole: Callable[[nn.Parameter], Tensor]) -> nn.Module:
    """With whole weights in fp32."""
    if isinstance(module, Nf4Linear):
        return module.dequantised(None if module.bias is None else whole(module.bias))
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if type(value) in (list, dict) else value
    twin._modules = {name: plain_copy(child, whole) for name, child in module.named_children()}
    twin._parameters = dict.fromkeys(module._parameters) | {
        name: nn.Parameter(whole(weight).to(torch.float32, copy=True), requires_grad=False)
        for name, weight in module.named_parameters(recurse=False)
    }
    return twin


@torch.no_grad()
def merged(wrapper: nn.Module, whole: Callable[[nn.Parameter], Tensor]) -> nn.Module:
    """peft merges in place, so it gets a copy of the layer."""
    layer: Any = plain_copy(wrapper, whole)
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(True, False, None)
    layer.merge()
    return layer.get_base_layer()


def refuse_unmergeable(model: PreTrainedModel) -> None:
    """Try it on the shapes alone, so that the run stops before it trains."""
    with explained("this adapter cannot be merged, for export or for generation", Exception):
        list(plain_weights(model, lambda name: model.get_parameter(name).to("meta")))
