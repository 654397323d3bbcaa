"""What the sections of the config are built from."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt


def from_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Name = Annotated[str, Field(min_length=1), BeforeValidator(from_path)]
Share = Annotated[float, Field(ge=0, le=1)]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$")]


class Section(BaseModel):
    """The docstring under each field is its line in docs/configuration.md."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    def derive(self, name: str, value: Any) -> None:
        """Fill in a setting that the user left open, and that depends on others."""
        setattr(self, name, value)
        self.model_fields_set.discard(name)

    def as_given(self) -> dict[str, Any]:
        """Without what was derived, which must follow any overrides."""
        tree = self.model_dump()
        for name, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, name), Section):
                tree[name] = value.as_given()
            elif field.default is None and name not in self.model_fields_set:
                del tree[name]
        return tree


class RoleConfig(Section):
    """How many actors a role has, and what each is given."""

    workers: PositiveInt = 1
    """Actors in this role."""
    cpus: PositiveFloat | None = None
    """CPUs reserved for each. By default, an even share of the smallest node, up to 4."""
    labels: dict[str, Label] = {}
    """Use only nodes with these Ray labels."""
    accelerator: Label | None = None
    """Use only nodes with this type of accelerator, such as `H100`."""
