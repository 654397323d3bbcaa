"""Write a model for `from_pretrained`, a few layers at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from prefray.storage import Folder, staged

type Weights = dict[str, Tensor]
FILE_BYTES = 4 << 30


def as_stored(model: PreTrainedModel, weights: Weights) -> Weights:
    """Whole layers' weights with the names and shapes of the model's files, as vLLM reads them."""
    return revert_weight_conversion(model, weights)


def write_model(
    model: PreTrainedModel,
    config: PreTrainedConfig,
    groups: Iterable[Weights],
    folder: Folder,
    file_bytes: int,
    dtype: torch.dtype,
) -> None:
    """All in one type: transformers takes the type of a file's first weight for the others'."""
    places: dict[str, str] = {}
    total = 0
    on_cpu = (
        {name: cast(weight.cpu(), dtype) for name, weight in group.items()} for group in groups
    )
    for number, (weights, last) in enumerate(bucketed(on_cpu, min(file_bytes, FILE_BYTES)), 1):
        name = "model.safetensors" if last and number == 1 else f"model-{number:05}.safetensors"
        stored = as_stored(model, weights)
        with staged(folder) as local:
            save_weights(stored, local / name)
        places |= dict.fromkeys(stored, name)
        total += sum(weight.nbytes for weight in stored.values())
        stored.clear()
        weights.clear()
    config.architectures = [type(model).__name__]
    for part in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
    with staged(folder) as local:
        if number > 1:
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (local / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if model.is_remote_code():
            custom_object_save(model, local, config)
        config.save_pretrained(local)
        if model.can_generate():  # `save_pretrained` refuses what many published models have.
            model.generation_config.to_json_file(local / "generation_config.json")


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if weight.is_floating_point() else weight


def save_weights(weights: Weights, path: Path) -> None:
    save_file({name: w.contiguous() for name, w in weights.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it.


def bucketed(groups: Iterable[Weights], limit: int) -> Iterator[tuple[Weights, bool]]:
    """Whole groups, joined up to `limit` bytes, and whether they are the last."""
    bucket: Weights = {}
    for group in groups:
        if bucket and sum(weight.nbytes for weight in (bucket | group).values()) > limit:
            yield bucket, False
            bucket = {}
        bucket |= group
    yield bucket, True
