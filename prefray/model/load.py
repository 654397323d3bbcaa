"""Load a model's weights."""

from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.utils import logging

from prefray.errors import PrefrayError, explained
from prefray.model.locate import Located

type Precision = Literal["bf16", "fp32"]
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def local_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fastest_precision() -> Precision:
    """bf16 where the hardware has instructions for it. Emulated, it is slower than fp32."""
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def load(source: Located, precision: Precision) -> PreTrainedModel:
    """The model on the CPU, in evaluation mode, which turns off every dropout."""
    return read(source, dtype=DTYPES[precision])


def mapped(source: Located, precision: Precision) -> PreTrainedModel:
    """Like `load`, but the weights stay in their files, in the files' type, until `settle`."""
    from accelerate import init_empty_weights  # Slow to import.

    config = source.config()
    config.dtype = None  # Then transformers goes by the files, and has nothing to convert.
    model = read(source, dtype="auto", config=config)
    # Buffers that the model computes must not be rounded to the files' type.
    with init_empty_weights(include_buffers=False):
        twin = skeleton(source, precision)
    stored = twin.state_dict()
    for name, buffer in twin.named_buffers():
        own = model.get_buffer(name)
        own.data = own.to(buffer.dtype) if name in stored else buffer
    return model


def settle(module: nn.Module, trained: torch.dtype, frozen: torch.dtype) -> None:
    """Copy a mapped module's weights to this process's device, except any already sharded."""
    for weight in module.parameters():
        if not (isinstance(weight, DTensor) or hasattr(weight, "ds_id")):
            dtype = trained if weight.requires_grad else frozen
            weight.data = weight.data.to(local_device(), dtype, copy=True)
    for buffer in module.buffers():
        buffer.data = buffer.data.to(local_device())


def skeleton(source: Located, precision: Precision) -> PreTrainedModel:
    return AutoModelForCausalLM.from_config(
        source.config(), dtype=DTYPES[precision], trust_remote_code=source.trusted
    )


def read(source: Located, kind: Any = AutoModelForCausalLM, **options: Any) -> PreTrainedModel:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    with explained(f"cannot load the weights of {source.name}", Exception):
        model, report = kind.from_pretrained(
            source.name, output_loading_info=True, **options, **source.options
        )
    if missing := sorted(report["missing_keys"]):
        raise PrefrayError(
            f"{source.name} lacks {len(missing)} of the weights, such as {missing[0]}"
        )
    for module in model.modules():
        if type(module) is NewGELUActivation:  # The same formula, in one pass where it takes eight.
            module.forward = nn.GELU("tanh").forward
    return model.eval()
