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
from prefray.config import ConfigLike, load_config
from prefray.data.pairs import Logps, Pair
from prefray.data.prepare import Preparer
from prefray.driver.exports import export_model
from prefray.driver.online.weight_sync import WeightSync
from prefray.driver.reference_group import load_frozen, score_shared
from prefray.driver.signals import deferred
from prefray.driver.trainer_group import TrainerGroup
from prefray.errors import PrefrayError
from prefray.losses import LossFunction
from prefray.noise.model import NoiseModel
from prefray.spec.models import locate_reference, refuse_other_vocabulary, saved_model
from prefray.storage import folder_at


class ScoringRole(Role):
    def tokenise(self, rows: Rows) -> list[Pair]:
        """The usable pairs in rows of any form that `prefray.train` reads."""
        return list(usable(self.preparer, rows))

    def score(self, pairs: Sequence[Pair]) -> Logps:
        """A row for each pair: the chosen reply's log-probability, then the rejected one's."""
        self.refuse_unfit(pairs)
        return self.scores(pairs) if pairs else np.zeros((0, 2), np.float32)

    @abstractmethod
    def scores(self, pairs: Sequence[Pair]) -> Logps: ...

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
        super().__init__(load_config(config).with_own_loss(loss))

    def start(self) -> None:
        source = (self.model, self.precision, self.max_length, self.config, self.loss)
        self.ranks, self.noise = TrainerGroup(self.workers, *source), NoiseModel(self.config, None)
        self.ranks.prepare(longest_pair=2 * self.max_length)

    @deferred()
    def step(
        self,
        pairs: Sequence[Pair],
        reference: Logps | None = None,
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
        rate = self.config.train.learning_rate if learning_rate is None else learning_rate
        if not 0 <= rate < math.inf:
            raise PrefrayError(f"the learning rate should be 0 or more, not {rate}")
        indices = np.full(len(pairs), -1)
        update = self.ranks.step(pairs, reference, rate, self.noise.guide(indices, pairs))
        return update.metrics | self.noise.observe(indices, pairs, update.margins)

    @deferred()
    def scores(self, pairs: Sequence[Pair]) -> Logps:
        return self.ranks.score(pairs)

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
            load_frozen(self.workers, found, self.config, self.max_length)

    def scores(self, pairs: Sequence[Pair]) -> Logps:
        return score_shared(self.workers, pairs)
