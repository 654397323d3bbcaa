"""The `data` section."""

import datetime
import os
from typing import Annotated, Any, Literal, Self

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
    """The prompt. Several are joined, with a blank line between them."""
    system: Name | None = None
    """A system message."""
    tools: Name | None = None
    """The tools that the chat template lists."""
    chosen: Name | None = None
    """The better reply."""
    rejected: Name | None = None
    """The worse reply."""
    score_chosen: Name | None = None
    """The better reply's score. Equal scores make a tie."""
    score_rejected: Name | None = None
    """The worse reply's score."""
    response_a: Name | None = None
    """The first of two replies that a vote decides between."""
    response_b: Name | None = None
    """The second of them."""
    vote: Name | None = None
    """Which of the two won."""
    responses: Name | list[Name] | None = None
    """A list of replies, or a column for each. Every two make a pair."""
    scores: Name | list[Name] | None = None
    """A score for each of those, given likewise."""
    ranks: Name | list[Name] | None = None
    """In place of scores, a rank for each. Lower is better."""
    completion: Name | None = None
    """The one reply of a demonstration or of a thumb."""
    thumb: Name | None = None
    """Whether that reply is good."""
    soft_label: Name | None = None
    """The chance that the first reply is the better one."""
    weight: Name | None = None
    """The pair's weight in the loss."""
    annotator: Name | None = None
    """Who gave the label. Each annotator gets a flip rate."""
    id: Name | None = None
    """Your own name for the row, which relabel.csv and suspects.jsonl show."""
    votes: dict[str, Share] = {}
    """For each value of the vote column, the chance that `response_a` is the better. For
    each value of the thumb column, 1 for up, 0 for down and 0.5 for neither."""

    @model_validator(mode="after")
    def has_one_judgement(self) -> Self:
        if self.scores and self.ranks:
            raise ValueError("give data.columns.scores or data.columns.ranks, not both")
        return self


class DataSource(Section):
    """Where some rows are."""

    path: Name
    """A file, a folder, a glob, a URL or a hub id."""
    subset: Name | None = None
    """A hub data set's configuration."""
    split: Name | None = None
    """The split of a hub data set or a folder."""
    revision: Name | None = None
    """A hub data set's branch, tag or commit."""
    weight: PositiveFloat | None = None
    """This source's share of each epoch, relative to the others."""
    columns: Columns | None = None
    """In place of `data.columns`, for this source."""


Sources = Annotated[list[DataSource], BeforeValidator(as_sources)]


class DataConfig(Section):
    """Which rows to read, and how they become tokens."""

    train: Sources = []
    """One [source](data.md#sources) or a list of them. It is required unless Python gives rows."""
    eval: Sources = []
    """Held-out pairs, given likewise."""
    eval_share: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = "auto"
    """Hold out this share of `data.train`, by prompt, in place of `data.eval`. `auto` takes
    [a little where the data can spare it](runs.md#held-out-data), and `null` none."""
    corrections: Name | None = None
    """An audit's relabel.csv, whose [verdicts](noise.md#verdicts) are applied to `data.train`."""
    columns: Columns = Columns()
    """The file's [own names](data.md#other-column-names) for prefray's columns."""
    chat_template: bool = False
    """Whether to render plain strings and transcripts as a chat. `model.chat_template` chooses
    another template for that."""
    date: datetime.date | None = None
    """What a chat template sees as today, such as `2026-03-14`. By default, the run's first day."""
    max_length: Annotated[int, Field(ge=2)] = 1024
    """The most tokens of a prompt with one reply."""
    max_skipped: Share = 0.2
    """Stop if more than this share of the rows give no pair."""
    shuffle: bool = True
    """Draw the pairs in a new order each epoch."""

    @model_validator(mode="after")
    def consistent(self) -> Self:
        if self.eval and isinstance(self.eval_share, float):
            raise ValueError("give data.eval or data.eval_share, not both")
        weighted = [source.weight is not None for source in self.train]
        if any(weighted) and (len(weighted) == 1 or not all(weighted)):
            raise ValueError("weights mix several sources in data.train, and each needs one")
        if any(source.weight for source in self.eval):
            raise ValueError("a weight has no effect in data.eval")
        return self
