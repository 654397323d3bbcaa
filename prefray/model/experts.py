"""Read a mixture's experts a layer at a time.

The files have a tensor for each expert, and the model has one for all of a layer's. So these
weights cannot stay mapped, and every rank would hold all of them until it had taken its shards.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from prefray.errors import PrefrayError
from prefray.model.source import ModelSource


class LazyExperts:
    """Has a model load with placeholders for its experts, and gives their values when asked."""

    def __init__(self, source: ModelSource) -> None:
        config = None if source.quantisation or source.is_multimodal else source.file("config.json")
        self.source, self.files = (
            source,
            sorted(config.parent.glob("model*.safetensors")) if config else [],
        )
        self.placeholders: set[Tensor] = set()
        self.names: dict[Tensor, str] = {}
        self.layer: dict[str, Tensor] = {}

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For the block in which the model loads. Then call `note_names`."""

        def replace(module: nn.Module, _: str, weight: nn.Parameter) -> nn.Parameter | None:
            if not (self.files and weight.is_cpu and type(module).__name__.endswith("Experts")):
                return None
            placeholder = nn.Parameter(weight.new_zeros(()).expand_as(weight))
            vars(placeholder).update(vars(weight))
            self.placeholders.add(placeholder)
            return placeholder

        with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
            yield

    def note_names(self, model: PreTrainedModel) -> None:
        self.names = {w: name for name, w in model.named_parameters() if w in self.placeholders}

    def value(self, weight: Tensor) -> Tensor:
        """Of any of the model's weights, as the files have it."""
        if not (name := self.names.get(weight)):
            return weight.data
        if name not in self.layer:
            self.layer = {}
            self.layer = self.read_layer(name)
        return self.layer.pop(name)

    def read_layer(self, name: str) -> dict[str, Tensor]:
        """The experts' weights in the layer of this one, joined by transformers' own rules."""
        layer = re.findall(r"\w+\.\d+\.", name)[0]
        stored: dict[str, Any] = {}
        for file in (safe_open(path, "pt") for path in self.files):
            keys = (key for key in file.keys() if f".{layer}" in f".{key}")  # noqa: SIM118
            stored |= {key: file.get_tensor(key) for key in keys}
        dtype = max((w.dtype for w in stored.values() if w.ndim > 1), key=lambda d: d.itemsize)
        with torch.device("meta"):
            twin = self.source.trained_class.from_config(
                self.source.config(), dtype=dtype, trust_remote_code=self.source.trusted
            )
        rules = LoadStateDictConfig(dtype=dtype, weight_mapping=get_model_conversion_mapping(twin))
        twin._load_pretrained_model(twin, stored, None, rules)
        found = {own: twin.get_parameter(own).data for own in self.names.values() if layer in own}
        if found[name].is_meta:
            raise PrefrayError(f"cannot find {name} in the files of {self.source.name}")
        return found
