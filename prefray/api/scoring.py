"""The trainer and the reference."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from prefray.api.role import Role, Rows, usable
from prefray.backends.base import PolicySpec
from prefray.config import ConfigLike, load_config, with_own_loss
from prefray.data.groups import Group, Scores
from prefray.data.pairs import Pair, batch_of
from prefray.data.prepare import Preparer
from prefray.driver.exports import export_model
from prefray.driver.online.weight_sync import WeightSync
from prefray.driver.reference_group import ReferenceGroup
from prefray.driver.signals import deferred
from prefray.driver.trainer_group import TrainerGroup
from prefray.errors import PrefrayError
from prefray.losses import LossFunction
from prefray.model.objective import PairObjective
from prefray.noise.model import NoiseModel
from prefray.spec.defaults import default_rate
from prefray.spec.models import locate_reference, refuse_other_vocabulary, saved_model
from prefray.storage import folder_at


class ScoringRole(Role):
    """A role whose model gives the log-probabilities of replies."""

    def tokenise(self, rows: Rows) -> list[Pair]:
        """The usable pairs in rows of any form that `prefray.train` reads."""
        return list(usable(self.preparer, rows))

    def score(self, pairs: Sequence[Pair]) -> Scores:
        """A row for each pair: the chosen reply's log-probability, then the rejected one's."""
        self.refuse_unfit(pairs)
        batch = batch_of(pairs)
        return (
            self.scores(batch.groups)[batch.reply_numbers]
            if pairs
            else np.zeros((0, 2), np.float32)
        )

    @abstractmethod
    def scores(self, groups: Sequence[Group]) -> Scores: ...

    def refuse_unfit(self, pairs: Sequence[Pair]) -> None:
        self.refuse_closed()
        if not (isinstance(pairs, Sequence) and all(isinstance(pair, Pair) for pair in pairs)):
            raise PrefrayError(f"a {self.name} takes a list of pairs, as `tokenise` gives them")

    @cached_property
    def preparer(self) -> Preparer:
        return Preparer(self.config.data, self.tokenizer, self.max_length, cache=None)


class Trainer(ScoringRole):
    """The policy, on `trainer.workers` actors."""

    name = "trainer"
    weight_sync: WeightSync | None = None
    """To the generator that followed it last."""

    def __init__(self, config: ConfigLike, *, loss: LossFunction | None = None) -> None:
        self.loss = loss
        super().__init__(with_own_loss(load_config(config), loss))

    def start(self) -> None:
        config = self.config
        self.objective = PairObjective(config.loss, self.loss, config.is_reward)
        self.rate = config.train.learning_rate or default_rate(config, self.model)
        self.noise = NoiseModel(config.loss, config.noise, config.train.batch_size)
        policy = PolicySpec.of(config, self.model, self.precision, self.max_length)
        self.ranks = TrainerGroup(self.workers, policy, self.objective)
        self.ranks.prepare(longest_pair=2 * self.max_length)

    @deferred()
    def step(
        self,
        pairs: Sequence[Pair],
        reference: Scores | None = None,
        learning_rate: float | None = None,
    ) -> dict[str, Any]:
        """Make one update, by default at `train.learning_rate`, and return its metrics."""
        self.refuse_unfit(pairs)
        if not pairs:
            raise PrefrayError("an update needs at least one pair")
        if not self.config.uses_reference:
            reference = np.zeros((len(pairs), 2), np.float32)
        if reference is None or np.shape(reference) != (len(pairs), 2):
            raise PrefrayError(
                "an update needs the reference's scores of its pairs, in their order"
            )
        rate = self.rate if learning_rate is None else learning_rate
        if not 0 <= rate < math.inf:
            raise PrefrayError(f"the learning rate should be 0 or more, not {rate}")
        indices, batch = np.full(len(pairs), -1), batch_of(pairs)
        reference = np.asarray(reference, np.float32)
        update = self.ranks.step(batch, reference, rate, self.noise.guide(indices, batch))
        margins = self.objective.margins(batch, update.scores, reference)
        return update.metrics | self.noise.observe(indices, batch, margins)

    @deferred()
    def scores(self, groups: Sequence[Group]) -> Scores:
        return self.ranks.score(groups)

    @deferred()
    def export(self, folder: str | PathLike[str]) -> None:
        """Write the model or the adapter, with its tokenizer, to a new or empty folder."""
        self.refuse_closed()
        target = folder_at(str(folder))
        if target.exists() and any(target.iterdir()):
            raise PrefrayError(f"{folder} is not empty; export to another folder")
        export_model(self.ranks, self.tokenizer, target)


class Reference(ScoringRole):
    """A frozen model, on `reference.workers` actors."""

    name = "reference"

    def start(self) -> None:
        self.group = ReferenceGroup(self.workers)
        self.load(None)

    def load(self, model: str | PathLike[str] | None) -> None:
        """Become another model, such as one that a trainer has exported. None is the config's."""
        self.refuse_closed()
        with ExitStack() as stack:
            if model:
                found = stack.enter_context(saved_model(self.config, model))
            else:
                found = locate_reference(self.config, self.model) or self.model
            refuse_other_vocabulary(found, self.model)
            self.group.load(found, self.precision, self.max_length)
            self.group.prepare(self.config.trainer)

    def scores(self, groups: Sequence[Group]) -> Scores:
        return self.group.score(groups).by_reply()
