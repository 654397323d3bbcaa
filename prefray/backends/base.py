"""What the trainer asks of a back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prefray.config import Config, LoraConfig, TrainConfig, TrainerConfig
from prefray.data.groups import Group
from prefray.model import attention, lora
from prefray.model.experts import LazyExperts
from prefray.model.load import DTYPES, Precision, mapped, move_to_device, quantise_base
from prefray.model.probe import choose_scorer, first_layers
from prefray.model.score import LockstepScorer, PackedScorer, Scorer
from prefray.model.source import ModelSource
from prefray.model.weights import refuse_unmergeable
from prefray.storage import Folder


@dataclass(frozen=True)
class PolicySpec:
    """The model to train, and the settings by which a trainer holds and updates it."""

    source: ModelSource
    precision: Precision
    max_length: int
    lora: LoraConfig | None
    trainer: TrainerConfig
    train: TrainConfig
    seed: int
    is_online: bool

    @classmethod
    def of(cls, config: Config, source: ModelSource, precision: Precision, max_length: int) -> Self:
        sections = config.model.lora, config.trainer, config.train
        return cls(source, precision, max_length, *sections, config.seed, bool(config.online))

    def checked(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.source.adapter and (self.merges or self.is_online):
            refuse_unmergeable(model)
        return model

    @property
    def merges(self) -> bool:
        """A reward model is always exported whole, so that it loads as a classifier."""
        return bool(self.lora and (self.lora.merge or self.source.as_reward))


@dataclass(frozen=True)
class OptimizerStep:
    """How to turn the gradient that has been summed into one update."""

    learning_rate: float
    divisor: float
    """The update's gradient is the sum over all packs of all ranks, divided by this."""
    max_norm: float | None
    applies: bool = True
    """If not, it only measures the gradient and drops it."""

    def clipping(self, norm: float) -> float:
        """What a gradient of this norm is further divided by."""
        return max(1.0, (norm + 1e-6) / (self.max_norm or math.inf))


class Backend(ABC):
    """Holds, updates and saves the weights. With several ranks, each makes the same calls."""

    model: PreTrainedModel
    scorer: Scorer
    why_plain: str | None
    adamw: torch.optim.AdamW

    def within[T](self, work: Callable[[], T]) -> T:
        """Do something with the model, with the weights outside its layers gathered."""
        return work()

    def forward(self, groups: Sequence[Group]) -> Tensor:
        return self.within(partial(self.scorer, groups))

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @abstractmethod
    def step(self, step: OptimizerStep) -> float:
        """Use up the gradient and return its norm. If that is not finite, the weights stay."""

    @abstractmethod
    def whole(self, name: str) -> Tensor:
        """A weight with all its shards; if it is trained, its fp32 master."""

    @abstractmethod
    def save(self, folder: Folder, copies: bool) -> Callable[[], None]:
        """Returns the rest of the work. If it `copies` the state, training may go on meanwhile."""

    @abstractmethod
    def load(self, folder: Folder, ranks: int) -> None:
        """`ranks` is how many saved it."""


class ShardedRoot(nn.Module):
    """The outermost sharded module. One call covers a pack's decoder and all its head's chunks."""

    scorer: Scorer

    def __init__(self, policy: PolicySpec) -> None:
        super().__init__()
        self.experts, dtype = LazyExperts(policy.source), DTYPES[policy.precision]
        with self.experts.left_out():
            model = mapped(policy.source, policy.precision)
        self.experts.note_names(model)
        probed = first_layers(model, value=self.experts.value).requires_grad_(False)
        move_to_device(probed, dtype, dtype)
        self.why_plain = choose_scorer(probed, policy.max_length)[1]
        lora.adapt(model, policy.source, policy.lora, policy.seed)
        self.model = policy.checked(model)
        if policy.source.quantize:
            quantise_base(model, policy.precision)

    def make_scorer(self, chunks_head: bool) -> Scorer:
        """Call once the weights are sharded."""
        if self.why_plain:
            self.scorer = LockstepScorer(self.model)
        else:
            self.model.set_attn_implementation(attention.NAME)
            self.scorer = PackedScorer(self.model, chunks_head=chunks_head)
        return self.scorer

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()


def make_adamw(weights: Iterable[tuple[Tensor, int]], weight_decay: float) -> torch.optim.AdamW:
    """`weights` come with their dimensions, which a shard may not show. Only matrices decay."""
    groups: dict[bool, list[Tensor]] = {True: [], False: []}
    for weight, dimensions in weights:
        groups[dimensions > 1].append(weight)
    return torch.optim.AdamW(
        [{"params": w, "weight_decay": weight_decay * is_2d} for is_2d, w in groups.items() if w],
        fused=True,
    )


def set_step(adamw: torch.optim.AdamW, learning_rate: float, divisor: float) -> None:
    """Set the next step. The fused kernel divides as it reads, which saves a pass."""
    for group in adamw.param_groups:
        group["lr"] = learning_rate
    device = next(weight for group in adamw.param_groups for weight in group["params"]).device
    adamw.grad_scale = torch.tensor(divisor, device=device)  # type: ignore[attr-defined]
