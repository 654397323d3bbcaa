"""The `loss` and `noise` sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from prefray.config.base import Section
from prefray.losses import LOSSES


class LossConfig(Section):
    """Which loss to train with, and its constants."""

    type: str = "auto"
    """`auto`, `dpo`, `cdpo`, `ipo`, `rdpo`, `drdpo`, `hinge` or `simpo`."""
    beta: PositiveFloat = 0.1
    """Scales log-ratios into margins. Higher keeps the policy nearer to the reference."""
    epsilon: float | Literal["auto"] | None = None
    """The flip rate for `cdpo`, `rdpo` (both default to `auto`, the estimate) and `ipo` (0)."""
    gamma: NonNegativeFloat | None = None
    """The margin that `simpo` asks for; 0.5 by default."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds this multiple of the chosen reply's negative log-probability a token."""
    length_average: bool = False
    """Divide each log-ratio by its reply's scored tokens."""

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
            if given is None or default is None:
                self.derive(name, default)
        if loss.reference_free and self.length_average:
            raise ValueError(f"loss.length_average has no effect: {self.type} always averages")
        if loss.log_of_mean and self.sft_weight:
            raise ValueError(f"{self.type} is not a sum over pairs, so it takes no loss.sft_weight")
        return self

    def flip_rate(self, finding: Mapping[str, Any]) -> float:
        """`finding` is a noise estimate, which `auto` goes by once it is determined."""
        if self.epsilon == "auto":
            return finding["epsilon"] if finding.get("determined") else 0.0
        return self.epsilon or 0.0


class NoiseConfig(Section):
    """How to treat and measure wrong labels."""

    correct_length_bias: bool = False
    """Learn the labels' taste for length apart from the policy, which then need not share it."""
    folds: Annotated[int, Field(ge=2, le=20)] = 3
    """How many models `prefray audit` trains, each without one part of the data."""
