"""The `loss` and `noise` sections."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, field_validator, model_validator

from prefray.config.base import Section
from prefray.losses import LOSSES, UNPAIRED, Unit

PAIR_SETTINGS = ("beta", "epsilon", "gamma", "sft_weight", "length_average")
OWN_SETTINGS = {"sft": (), "kto": ("beta", "desirable_weight", "undesirable_weight")}


class LossConfig(Section):
    """Which loss to train with, and its constants."""

    type: str = "auto"
    """`auto`, `dpo`, `cdpo`, `ipo`, `rdpo`, `drdpo`, `hinge`, `simpo` or `orpo` for pairs; `sft`
    for demonstrations; `kto` for thumbs."""
    beta: PositiveFloat = 0.1
    """Scales log-ratios into margins. Higher keeps the policy nearer to the reference. For a
    reward model it is 1 by default, and for `orpo` it is the weight of the odds ratio."""
    epsilon: float | Literal["auto"] | None = None
    """The flip rate for `cdpo`, `rdpo` (both default to `auto`, the estimate) and `ipo` (0)."""
    gamma: NonNegativeFloat | None = None
    """The margin that `simpo` asks for; 0.5 by default."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds this multiple of the chosen reply's negative log-probability a token."""
    length_average: bool = False
    """Divide each log-ratio by its reply's scored tokens."""
    desirable_weight: PositiveFloat | None = None
    """kto: the weight of a thumbs-up. By default the rarer thumb is weighed up to the other."""
    undesirable_weight: PositiveFloat | None = None
    """kto: the weight of a thumbs-down. If only one of the two is set, the other is 1."""

    @field_validator("type")
    @classmethod
    def known(cls, name: str) -> str:
        if name.lower() not in LOSSES | UNPAIRED:
            raise ValueError(f"should be one of {', '.join(LOSSES | UNPAIRED)}")
        return name.lower()

    @field_validator("epsilon")
    @classmethod
    def below_half(cls, epsilon: float | str | None) -> float | str | None:
        if isinstance(epsilon, float) and not 0 <= epsilon < 0.5:
            raise ValueError("should be at least 0 and below 0.5, where labels carry no signal")
        return epsilon

    @model_validator(mode="after")
    def fit_the_loss(self) -> Self:
        for name, field in LossConfig.model_fields.items():
            applies = name in OWN_SETTINGS.get(self.type, PAIR_SETTINGS)
            if name != "type" and not applies and getattr(self, name) != field.default:
                raise ValueError(f"loss.{name} has no effect on {self.type}; remove it")
        if not (loss := LOSSES.get(self.type)):
            return self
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

    @property
    def unit(self) -> Unit:
        return UNPAIRED.get(self.type, "pairs")

    def as_given(self) -> dict[str, Any]:
        given = super().as_given()
        return {k: v for k, v in given.items() if k != "beta" or k in self.model_fields_set}

    @property
    def needs_opinion(self) -> bool:
        """Whether its updates depend on the second opinion of the labels."""
        return self.epsilon == "auto" or (self.type in LOSSES and LOSSES[self.type].adaptive)

    def flip_rate(self, finding: Mapping[str, Any]) -> float:
        """`finding` is a noise estimate, which `auto` goes by once it is determined."""
        if self.epsilon == "auto":
            return finding["epsilon"] if finding.get("determined") else 0.0
        return self.epsilon or 0.0


class NoiseConfig(Section):
    """How to treat and measure wrong labels."""

    correct_length_bias: bool = False
    """Learn the labels' taste for length apart from the policy, which then need not share it."""
