"""What a trainer's rank needs of its device. A run, `check` and `plan` all go by this."""

from functools import cache, cached_property
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from prefray.backends.base import PolicySpec
from prefray.config import LoraConfig, TrainerConfig
from prefray.errors import PrefrayError
from prefray.model import lora
from prefray.model.load import DTYPES, Precision, skeleton
from prefray.model.memory import LARGEST_PACK, MemoryPlan, choose_plan, thrift
from prefray.model.quantize import BYTES_A_WEIGHT, quantisable
from prefray.model.score import decoder_layers
from prefray.model.source import ModelSource
from prefray.model.trace import Activations

AMPLE = 8
"""With this many times the estimate to spare, a plan needs no trace."""


class StateBytes(NamedTuple):
    """What a rank holds besides activations."""

    weights: int
    """The working and the master weights."""
    coming: int
    """The fp32 gradient, Adam's two moments and any gathered layers, which come with an update."""


class ModelMemory:
    """A model's shapes, with the adapter that is trained, or else frozen."""

    def __init__(
        self, source: ModelSource, precision: Precision, new: LoraConfig | None, trains: bool
    ) -> None:
        with torch.device("meta"):
            self.model: PreTrainedModel = skeleton(source, precision)
        lora.adapt(self.model, source, new)
        self.model.to("meta", DTYPES[precision])
        if not trains:
            self.model.requires_grad_(False)
        self.width = DTYPES[precision].itemsize
        layers = quantisable(self.model).values() if source.quantize else []
        self.quantised = {layer.weight for layer in layers}
        self.activations = cache(lambda chunks_head=True: Activations(self.model, chunks_head))

    def count(self, module: torch.nn.Module) -> int:
        """Of its weights that are not quantised."""
        return sum(w.numel() for w in module.parameters() if w not in self.quantised)

    @cached_property
    def quantised_bytes(self) -> int:
        """With the largest matrix dequantised, as one always is."""
        sizes = [weight.numel() for weight in self.quantised]
        return int(BYTES_A_WEIGHT * sum(sizes) + self.width * max(sizes, default=0))

    @property
    def frozen_bytes(self) -> int:
        """Of a copy that only infers."""
        return self.width * self.count(self.model) + self.quantised_bytes


class TrainerMemory:
    """A rank's state, its plan for the memory that it has, and its peak under that plan."""

    def __init__(self, model: ModelMemory, trainer: TrainerConfig) -> None:
        self.model, self.trainer = model, trainer
        self.activations = model.activations(trainer.zero_stage != 3)
        self.trained = model.model.num_parameters(only_trainable=True)

    @classmethod
    def of(cls, policy: PolicySpec) -> "TrainerMemory":
        return cls(ModelMemory(policy.source, policy.precision, policy.lora, True), policy.trainer)

    @cached_property
    def state(self) -> StateBytes:
        model, trained, ranks = self.model, self.trained, self.trainer.workers
        total, width, stage = model.count(model.model), model.width, self.trainer.zero_stage
        if stage:
            shard = 0 if self.trainer.offload else 4 * trained // ranks
            weights = width * total // (ranks if stage == 3 else 1) + shard
            coming = 4 * trained // (ranks if stage > 1 else 1) + 2 * shard
        else:
            working = width * trained if ranks == 1 and width < 4 else 0
            weights = (width * (total - trained) + 4 * trained + working) // ranks
            coming = 12 * trained // ranks
        if stage == 3 or (ranks > 1 and not stage):
            # Whole during a pack: the embeddings, the head and two layers, with any gradients.
            layers, share = list(map(model.count, decoder_layers(model.model))), trained / total
            outer, layer = total - sum(layers), max(layers, default=0)
            coming += int(
                width * (outer + 2 * layer) + share * (width * outer + (width + 4) * layer)
            )
        return StateBytes(weights + model.quantised_bytes, coming)

    def plan(self, spare: float, longest: int, device: str) -> MemoryPlan:
        """`spare` is what the state leaves, and `longest` the tokens of the largest pair."""
        fastest = MemoryPlan(
            self.trainer.tokens_per_pack or LARGEST_PACK[device], *thrift(self.trainer)[0]
        )
        if AMPLE * self.activations.estimated(at_least(fastest, longest)) < spare:
            return fastest
        return choose_plan(spare, self.activations.peak, longest, device, self.trainer)

    def smallest_plan(self, longest: int) -> MemoryPlan:
        """The longest pair alone, with every saving that is allowed."""
        return MemoryPlan(
            max(longest, self.trainer.tokens_per_pack or 0), *thrift(self.trainer)[-1]
        )

    def least(self, longest: int) -> float:
        return self.activations.peak(self.smallest_plan(longest))

    def checked_plan(self, spare: float, longest: int, device: str) -> MemoryPlan:
        """A CPU may have swap to fall back on, so only a GPU is refused."""
        plan = self.plan(spare, longest, device)
        is_tight = (plan.recompute, plan.offload) == thrift(self.trainer)[-1]
        if device == "cuda" and is_tight and (needed := self.least(longest)) > spare:
            state = sum(self.state)
            raise PrefrayError(
                f"the model is too large for this GPU: a trainer needs {state / 2**30:.1f} GiB for"
                f" its weights and their state and {needed / 2**30:.1f} GiB for the longest pair,"
                f" and has {(spare + state) / 2**30:.1f} GiB. Raise trainer.workers, set model.lora"
                " and model.quantize, or lower data.max_length; prefray plan finds the least change"
            )
        return plan


def at_least(plan: MemoryPlan, tokens: int) -> MemoryPlan:
    """A pair that is over the budget is still one pack."""
    return plan._replace(tokens_per_pack=max(plan.tokens_per_pack, tokens))
