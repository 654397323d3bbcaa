"""Load a model's weights."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.utils import logging

from prefray.config import LoraConfig
from prefray.errors import PrefrayError, explained
from prefray.model.lora import adapt, base_name, is_adapted
from prefray.model.quantize import quantise
from prefray.model.reward import HEAD_WEIGHT, start_head
from prefray.model.source import ModelSource, embedding_rows
from prefray.model.towers import without_encoders, without_speech

type Precision = Literal["bf16", "fp32"]
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def local_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fastest_precision() -> Precision:
    """bf16 where the hardware has instructions for it. Emulated, it is slower than fp32."""
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def load(source: ModelSource, precision: Precision) -> PreTrainedModel:
    """The language model on the CPU, in evaluation mode, which turns off every dropout.

    Load it and move it to its device within `source.unchanged()`.
    """
    model = read(source, source.trained_class, dtype=DTYPES[precision], **dequantising(source))
    return owned(without_encoders(model))


def owned(model: PreTrainedModel) -> PreTrainedModel:
    """Weights that are to stay on the CPU would otherwise follow any change to their file."""
    if local_device().type == "cpu":
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model


def load_adapted(
    source: ModelSource, precision: Precision, new: LoraConfig | None = None, seed: int = 0
) -> PreTrainedModel:
    """Like `load`, with the source's adapter or else a `new` one, and quantised if it says so."""
    model = (mapped if source.quantize else load)(source, precision)
    adapt(model, source, new, seed)
    if source.quantize:
        quantise_base(model, precision)
        for weight in (weight for weight in model.parameters() if not weight.requires_grad):
            weight.data = weight.data.to(DTYPES[precision])
        owned(model)
    return model


def quantise_base(model: PreTrainedModel, precision: Precision) -> None:
    if not is_adapted(model):
        model.requires_grad_(False)
    quantise(model, local_device(), DTYPES[precision])


def mapped(source: ModelSource, precision: Precision) -> PreTrainedModel:
    """Like `load`, but the weights stay in their files, as stored, until `move_to_device`."""
    from accelerate import init_empty_weights  # Slow to import.

    model = without_encoders(read_mapped(source, precision, source.trained_class))
    # Buffers that the model computes must not be rounded to the files' type.
    with init_empty_weights(include_buffers=False):
        twin = skeleton(source, precision)
    stored = twin.state_dict()
    for name, buffer in twin.named_buffers():
        own = model.get_buffer(name)
        own.data = own.to(buffer.dtype) if name in stored else buffer
    return model


def read_mapped(source: ModelSource, precision: Precision, kind: Any) -> PreTrainedModel:
    if source.quantisation:
        model = read(source, kind, dtype=DTYPES[precision], **dequantising(source))
    else:
        config = copy.deepcopy(source.stored_config)
        config.dtype = None  # Then transformers goes by the files, and has nothing to convert.
        model = read(source, kind, dtype="auto", config=config)
    for name in source.adapter.shapes if source.adapter else []:
        with suppress(AttributeError):  # The adapter's own copy may have more digits.
            weight = model.get_parameter(base_name(name))
            weight.data = weight.data.float()
    return model


def dequantising(source: ModelSource) -> dict[str, Any]:
    """On a GPU, transformers would keep the quantised weights, which have no gradient."""
    if not source.quantisation:
        return {}
    config = copy.deepcopy(source.stored_config)
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            settings["dequantize"] = True
    return {"config": config}


def move_to_device(
    module: nn.Module,
    trained: torch.dtype,
    frozen: torch.dtype,
    value: Callable[[Tensor], Tensor] = Tensor.detach,
) -> None:
    """Copy a mapped module's weights to this process's device, except any already sharded."""
    for weight in module.parameters():
        if not (isinstance(weight, DTensor) or hasattr(weight, "ds_id")):
            dtype = trained if weight.requires_grad else frozen
            weight.data = value(weight).to(local_device(), dtype, copy=True)
    for buffer in module.buffers():
        buffer.data = buffer.data.to(local_device(), copy=True)


def skeleton(source: ModelSource, precision: Precision) -> PreTrainedModel:
    model = source.trained_class.from_config(
        source.config(), dtype=DTYPES[precision], trust_remote_code=source.trusted
    )
    return without_encoders(model)


def read(source: ModelSource, kind: Any, **options: Any) -> PreTrainedModel:
    """The base model, in the shape that the source's adapter needs."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    if source.stored_config.model_type == "qwen2_5_omni":
        own = transformers.Qwen2_5OmniForConditionalGeneration
        kind = super(own, own)  # Its own loader adds the voices, and fails on a loading report.
    if source.as_reward:
        options.setdefault("config", copy.deepcopy(source.stored_config))
    with explained(f"cannot load the weights of {source.name}", Exception):
        model, report = kind.from_pretrained(
            source.name, output_loading_info=True, **options, **source.options
        )
    shapes = source.adapter.shapes if source.adapter else {}
    lacking = set(report["missing_keys"])
    if source.as_reward and HEAD_WEIGHT in lacking:
        start_head(model)
        lacking.remove(HEAD_WEIGHT)
    if missing := sorted(lacking - set(map(base_name, shapes))):
        raise PrefrayError(
            f"{source.name} lacks {len(missing)} of the weights, such as {missing[0]}"
        )
    if shapes and (rows := embedding_rows(without_speech(model), shapes)):
        resize_embeddings(without_speech(model), rows)
    for module in model.modules():
        if type(module) is NewGELUActivation:  # The same formula, in one pass where it takes eight.
            module.forward = nn.GELU("tanh").forward
    return model.eval()


@torch.no_grad()
def resize_embeddings(model: PreTrainedModel, rows: int) -> None:
    """New rows start at the mean of the others, alike in every role, until the adapter loads."""
    if rows != (before := len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(rows, mean_resizing=False)
        for end in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
            end.weight[before:] = end.weight[:before].mean(0)
