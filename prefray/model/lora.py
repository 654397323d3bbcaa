"""LoRA, through peft. The adapter goes into the model itself, so scoring needs no other code."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from prefray.config import LoraConfig
from prefray.errors import PrefrayError, explained
from prefray.model.export import Weights, save_weights
from prefray.model.source import ModelSource
from prefray.model.towers import freeze_towers, towers

NAME = "default"


def adapt(
    model: PreTrainedModel, source: ModelSource, new: LoraConfig | None = None, seed: int = 0
) -> None:
    """Add the source's adapter or else a `new` one, in fp32, and freeze all other weights."""
    if not (source.adapter or new):
        return
    import peft  # Slow to import, and most runs do not need it.

    with explained("cannot add the LoRA adapter", Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Found missing adapter keys")
        if found := source.adapter:
            place = {"is_trainable": True, "revision": found.commit, "torch_device": "cpu"}
            adapted = peft.PeftModel.from_pretrained(model, found.name, **place)
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            # peft has rounded the layers that the adapter replaces to the base's type.
            if any(weight.dtype != torch.float32 for weight in trained):
                for weight in trained:
                    weight.data = weight.data.float()
                adapted.load_adapter(found.name, NAME, **place)
        elif new:
            rank = new.rank or new.DEFAULT_RANK
            settings = peft.LoraConfig(
                task_type="SEQ_CLS" if source.as_reward else "CAUSAL_LM",
                r=rank,
                lora_alpha=new.alpha or 2 * rank,
                target_modules=new.targets or "all-linear",
                exclude_modules=pattern_of(towers(model)),
            )
            peft.get_peft_model(model, settings, revision=source.commit)
            layers = [f".{name}" for name, part in model.named_modules() if hasattr(part, "lora_A")]
            for target in new.targets:  # peft is content if any one of them is there.
                if not any(name.endswith(f".{target}") for name in layers):
                    raise PrefrayError(f"model.lora.targets: there is no layer named {target}")
            for weight in (weight for weight in model.parameters() if weight.requires_grad):
                weight.data = weight.data.float()  # peft leaves a reward head in the base's type.
            randomise(model, seed)
    freeze_towers(model.eval())
    if not any(weight.requires_grad for weight in model.parameters()):
        raise PrefrayError("the LoRA adapter has nothing in the language model")


def pattern_of(paths: list[str]) -> str | None:
    """Matches these modules and all within them."""
    return rf"({'|'.join(map(re.escape, paths))})(\..*)?" if paths else None


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    """peft's own start, but alike on every rank and not rounded to the base's precision."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_A." in name:
            bound = weight.shape[1] ** -0.5
            weight.uniform_(-bound, bound, generator=generator)


def resolved(model: nn.Module) -> dict[str, Any] | None:
    """The adapter's settings, with the kinds of layer that it is really in."""
    if not is_adapted(model):
        return None
    settings = vars(model)["peft_config"][NAME]
    layers = {
        name.rpartition(".")[2] for name, part in model.named_modules() if hasattr(part, "lora_A")
    }
    return {"rank": settings.r, "alpha": settings.lora_alpha, "targets": sorted(layers)}


def is_adapted(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also freezes the adapter, which a sharded model does not survive."""
    layers = [part for part in model.modules() if hasattr(part, "lora_A")]
    for layer in layers:
        vars(layer)["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer in layers:
            vars(layer)["_disable_adapters"] = False


def base_name(name: str) -> str:
    """What a weight was called before peft wrapped its layer."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name)


def frozen_part(model: PreTrainedModel, adapter: ModelSource) -> Weights:
    """The weights of the base that an adapter replaces and does not train, such as embeddings."""
    frozen = {n for n, w in model.named_parameters(remove_duplicate=False) if not w.requires_grad}
    return {name: w.clone() for name, w in adapter.adapter_weights().items() if name in frozen}


def adapter_weights(model: PreTrainedModel, weights: Weights) -> Weights:
    """Those of the model's `weights` that peft would save, by the names that it gives them."""
    import peft

    first = {weight: name for name, weight in model.named_parameters()}
    absent = torch.empty(0)  # peft insists on an entry for each of its modules.
    named = model.named_parameters(remove_duplicate=False)
    state = {name: weights.get(first[weight], absent) for name, weight in named}
    chosen = peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)
    return {name: w.detach().clone() for name, w in chosen.items() if w is not absent}


def save_adapter(weights: Weights, settings: Any, folder: Path) -> None:
    save_weights(weights, folder / "adapter_model.safetensors")
    settings.save_pretrained(folder)
