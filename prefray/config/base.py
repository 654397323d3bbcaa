"""What the sections of the config are built from."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt


def from_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Name = Annotated[str, Field(min_length=1), BeforeValidator(from_path)]
Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class RoleConfig(Section):
    """How many actors a role has, and what each is given."""

    workers: PositiveInt = 1
    cpus: PositiveFloat | None = None
    labels: dict[str, str] = {}
    accelerator: Name | None = None
