"""The `loss` and `noise` sections."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, field_validator, model_validator

from prefray.config.base import Section
from prefray.losses import LOSSES


class LossConfig(Section):
    type: str = "auto"
    beta: PositiveFloat = 0.1
    epsilon: float | Literal["auto"] | None = None
    gamma: NonNegativeFloat | None = None
    sft_weight: NonNegativeFloat = 0.0
    length_average: bool = False

    @field_validator("type")
    @classmethod
    def known(cls, name: str) -> str:
        if name.lower() not in LOSSES:
            raise ValueError(f"should be one of {', '.join(LOSSES)}")
        return name.lower()

    @field_validator("epsilon")
    @classmethod
    def below_half(cls, epsilon: float | str | None) -> float | str | None:
        if isinstance(epsilon, float) and not 0 <= epsilon < 0.5:
            raise ValueError("should be at least 0 and below 0.5, where labels carry no signal")
        return epsilon

    @model_validator(mode="after")
    def fit_the_loss(self) -> Self:
        loss = LOSSES[self.type]
        for name in ("epsilon", "gamma"):
            given, default = getattr(self, name), getattr(loss, name)
            if default is None and isinstance(given, float):
                users = [key for key, other in LOSSES.items() if getattr(other, name) is not None]
                raise ValueError(
                    f"loss.{name} has no effect on {self.type}, only on {', '.join(users)};"
                    " remove it or set it to null"
                )
            setattr(self, name, default if given is None or default is None else given)
        if loss.reference_free and self.length_average:
            raise ValueError(f"loss.length_average has no effect: {self.type} always averages")
        if loss.log_of_mean and self.sft_weight:
            raise ValueError(f"{self.type} is not a sum over pairs, so it takes no loss.sft_weight")
        return self


class NoiseConfig(Section):
    correct_length_bias: bool = False
