"""LoRA, through peft. The adapter goes into the model itself, so scoring needs no other code."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prefray.config import LoraConfig
from prefray.errors import PrefrayError, explained
from prefray.model.export import save_weights
from prefray.model.locate import Located

NAME = "default"
BASE = "base_layer."


def adapt(
    model: PreTrainedModel, source: Located, new: LoraConfig | None = None, seed: int = 0
) -> None:
    """Add the source's adapter or else a `new` one, in fp32, and freeze all other weights."""
    if not (source.adapter or new):
        return
    import peft  # Slow to import, and most runs do not need it.

    with explained("cannot add the LoRA adapter", Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Found missing adapter keys")
        if found := source.adapter:
            peft.PeftModel.from_pretrained(
                model, found.name, is_trainable=True, revision=found.commit, torch_device="cpu"
            )
        elif new:
            rank = new.rank or new.DEFAULT_RANK
            settings = peft.LoraConfig(
                task_type="CAUSAL_LM",
                r=rank,
                lora_alpha=new.alpha or 2 * rank,
                target_modules=new.targets or "all-linear",
            )
            peft.get_peft_model(model, settings, revision=source.commit)
            adapted = [
                f".{name}" for name, part in model.named_modules() if hasattr(part, "lora_A")
            ]
            for target in new.targets:  # peft is content if any one of them is there.
                if not any(name.endswith(f".{target}") for name in adapted):
                    raise PrefrayError(f"the model has no layer named {target}")
            randomise(model, seed)
    model.eval()


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    """peft's own start, but alike on every rank and not rounded to the base's precision."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_A." in name:
            bound = weight.shape[1] ** -0.5
            weight.uniform_(-bound, bound, generator=generator)


def is_adapted(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def refuse_unmergeable(model: PreTrainedModel) -> None:
    for name, weight in model.named_parameters():
        path, _, part = name.rpartition(".lora_")
        if weight.requires_grad and not (
            part in (f"A.{NAME}.weight", f"B.{NAME}.weight")
            and type(model.get_submodule(path)).__name__ == "Linear"
        ):
            raise PrefrayError(
                f"only plain LoRA on linear layers can be merged, for export or for generation,"
                f" and this adapter has {name}"
            )


def merged(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole layers' weights as the base model names them, with the adapter added in."""
    result = {}
    for name, weight in weights.items():
        if name.endswith(f".{BASE}weight"):
            path = name.removesuffix(f".{BASE}weight")
            layer = model.get_submodule(path)
            a, b = (weights[f"{path}.lora_{side}.{NAME}.weight"] for side in "AB")
            change = layer.scaling[NAME] * b @ a
            weight = weight + (change.T if layer.fan_in_fan_out else change)
        if ".lora_" not in name:
            result[name.replace(BASE, "")] = weight
    return result


def save_adapter(model: PreTrainedModel, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write the trained weights as peft does."""
    import peft

    chosen = peft.get_peft_model_state_dict(model, dict(weights), save_embedding_layers=False)
    named = {f"base_model.model.{name}": weight for name, weight in chosen.items()}
    save_weights(named, folder / "adapter_model.safetensors")
    settings = copy.copy(model.peft_config[NAME])
    settings.inference_mode = True
    settings.save_pretrained(folder)
