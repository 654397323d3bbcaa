"""The `data` section."""

import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from prefray.config.base import Name, Section, Share


def as_sources(value: Any) -> Any:
    """One source or several, each a path alone or a section."""
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in items]


class Columns(Section):
    """A file's own names for prefray's columns."""

    prompt: Name | list[Name] | None = None
    """Several are joined, with a blank line between them."""
    system: Name | None = None
    tools: Name | None = None
    chosen: Name | None = None
    rejected: Name | None = None
    score_chosen: Name | None = None
    score_rejected: Name | None = None
    response_a: Name | None = None
    response_b: Name | None = None
    vote: Name | None = None
    responses: Name | None = None
    scores: Name | None = None
    soft_label: Name | None = None
    weight: Name | None = None
    annotator: Name | None = None
    votes: dict[str, Share] = {}
    """For each value of the vote column, the chance that `response_a` is the better."""


class Source(Section):
    path: Name
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None
    weight: PositiveFloat | None = None
    columns: Columns | None = None


Sources = Annotated[list[Source], BeforeValidator(as_sources)]


class DataConfig(Section):
    train: Sources = []
    eval: Sources = []
    eval_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    columns: Columns = Columns()
    chat_template: bool = False
    max_length: Annotated[int, Field(ge=2)] = 1024
    max_skipped: Share = 0.2
    shuffle: bool = True

    @model_validator(mode="after")
    def consistent(self) -> Self:
        if self.eval and self.eval_share:
            raise ValueError("give data.eval or data.eval_share, not both")
        weighted = [source.weight is not None for source in self.train]
        if any(weighted) and (len(weighted) == 1 or not all(weighted)):
            raise ValueError("weights mix several sources in data.train, and each needs one")
        if any(source.weight for source in self.eval):
            raise ValueError("a weight has no effect in data.eval")
        return self
