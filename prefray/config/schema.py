"""Every setting, with its default and its limits. docs/configuration.md describes them."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from prefray.config.base import Name, Section
from prefray.config.data import DataConfig
from prefray.config.loss import LossConfig, NoiseConfig
from prefray.losses import LOSSES


class ModelConfig(Section):
    name: Name
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lora: None = None


class TrainConfig(Section):
    batch_size: PositiveInt = 32
    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    learning_rate: PositiveFloat = 1e-6
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0

    @model_validator(mode="after")
    def has_an_end(self) -> Self:
        if self.epochs is None and self.max_steps is None:
            self.epochs = 1
        return self


class EvalConfig(Section):
    every: PositiveInt | None = None


class TrainerConfig(Section):
    workers: Annotated[int, Field(ge=1, le=1)] = 1
    backend: Literal["torch"] = "torch"
    tokens_per_pack: PositiveInt | None = None
    recompute: bool | None = None


class ReferenceConfig(Section):
    name: Name | None = None
    workers: PositiveInt = 1


class Config(Section):
    output: Name
    cache_dir: Name | None = "~/.cache/prefray"
    seed: NonNegativeInt = 0
    model: ModelConfig
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    noise: NoiseConfig = NoiseConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    trainer: TrainerConfig = TrainerConfig()
    reference: ReferenceConfig = ReferenceConfig()

    @field_validator("output", "cache_dir")
    @classmethod
    def is_a_folder(cls, path: str | None) -> str | None:
        if path and "://" in path:
            raise ValueError("should be a folder, not a URL")
        return path

    @model_validator(mode="after")
    def uses_its_reference(self) -> Self:
        if LOSSES[self.loss.type].reference_free and self.reference != ReferenceConfig():
            raise ValueError(f"reference has no effect: {self.loss.type} uses none")
        return self
