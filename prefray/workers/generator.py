"""Writes replies with a copy of the policy."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec

import torch

from prefray.config import LoraConfig
from prefray.config.online import GenerationConfig
from prefray.errors import needs_extra
from prefray.model.export import Weights
from prefray.model.load import DTYPES, Precision, load, load_adapted, local_device
from prefray.model.source import ModelSource
from prefray.model.towers import renaming
from prefray.model.weights import plain_weights, refuse_unmergeable
from prefray.rollout.engines.base import Engine, Request, Sample, Sampling
from prefray.rollout.engines.local import TransformersEngine
from prefray.rollout.engines.rounding import dithered
from prefray.rollout.engines.vllm import VllmEngine


class GeneratorWorker:
    """Holds an engine, and keeps its weights up to date."""

    def __init__(
        self,
        model: ModelSource,
        precision: Precision,
        max_length: int,
        config: GenerationConfig,
        gpu_room: float | None = None,
        new: LoraConfig | None = None,
    ) -> None:
        """On a GPU that other roles use too, `gpu_room` is the share of it that they leave.

        With a `new` adapter, the base stays as it is, and updates hold that adapter alone.
        """
        self.precision = precision
        self.engine_name = choose_engine(config, bool(model.quantisation or model.quantize))
        self.engine: Engine
        with model.unchanged():
            if self.engine_name == "vllm":
                self.engine = VllmEngine(model, precision, max_length, config, gpu_room, new)
            elif new:
                adapted = load_adapted(model, precision, new).to(local_device())
                for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
                    weight.data = weight.data.to(DTYPES[precision])
                self.engine = TransformersEngine(adapted)
            else:
                self.engine = TransformersEngine(load(model, precision).to(local_device()))
        if model.adapter or (model.quantize and not new):
            self.read(model)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        return self.engine.generate(requests, sampling)

    def update(self, buckets: Iterable[Weights], version: int) -> None:
        """Take what the trainer's `named_weights` gives, or else its `adapter`."""
        self.engine.update(buckets, version)

    @torch.no_grad()
    def read(self, source: ModelSource) -> None:
        """Take the weights of a saved model or adapter, of the same shape."""
        with source.unchanged():
            model = load_adapted(source, self.precision)
            groups = plain_weights(model)
            if source.adapter:
                refuse_unmergeable(model)
                groups = (dithered(group, DTYPES[self.precision]) for group in groups)
            renamed = renaming(model, self.engine.model)
            self.update(({renamed(name): w for name, w in group.items()} for group in groups), 0)

    def sleep(self) -> None:
        """Leave the GPU to the trainer. It needs an update before it can generate again."""
        self.engine.sleep()


def choose_engine(config: GenerationConfig, quantised: bool = False) -> str:
    if config.engine == "vllm" or config.tensor_parallel > 1 or config.gpu_memory:
        if not find_spec("vllm"):
            raise needs_extra("vllm", "the vllm engine")
        return "vllm"
    suits_vllm = config.engine == "auto" and torch.cuda.is_available() and find_spec("vllm")
    return "vllm" if suits_vllm and not quantised else "transformers"
