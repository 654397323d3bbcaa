"""The roles, for a loop of your own. Each starts its actors, and releases them when it is closed.

They take the same config as `prefray.train`, and keep no checkpoints.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from os import PathLike
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from prefray.cluster.actor import gather
from prefray.cluster.connect import connected
from prefray.cluster.share import Shared
from prefray.config import ConfigLike, load_config
from prefray.config.online import OnlineConfig
from prefray.data.account import account, refuse_losses
from prefray.data.pairs import Logps, Pair
from prefray.data.pairset import PairSet
from prefray.data.prepare import Preparer
from prefray.data.prompts import Prompt, PromptPreparer, prompt_at
from prefray.driver.finish import export_model
from prefray.driver.models import (
    length_limit,
    locate_policy,
    locate_reference,
    refuse_other_vocabulary,
)
from prefray.driver.online.panel import start_generators, write
from prefray.driver.online.relay import Relay
from prefray.driver.references import become, score_shared
from prefray.driver.staff import Staff, precision_for
from prefray.driver.trainers import Trainers
from prefray.errors import PrefrayError
from prefray.losses import LossFunction
from prefray.model.locate import locate
from prefray.noise.model import NoiseModel
from prefray.online.judges.brief import brief
from prefray.online.judges.function import JudgeFunction
from prefray.online.pairing import choose
from prefray.online.records import pair_record
from prefray.online.verdict import Case
from prefray.online.writer import Writer
from prefray.roles import judge
from prefray.storage import folder_at

Rows = Iterable[dict[str, Any]]


class Replies(NamedTuple):
    prompt: Prompt
    texts: list[str]
    ended: list[bool]
    """False for a reply that was cut at the length limit."""


def usable(preparer: Preparer, rows: Rows) -> PairSet:
    read = preparer.read([], "train", rows)
    refuse_losses(account(read, preparer.tokeniser.tokenizer), preparer.config.max_skipped)
    return read.pairs


class Role(ABC):
    name: ClassVar[str]

    def __init__(self, config: ConfigLike) -> None:
        self.config = load_config(config)
        self.model = locate_policy(self.config)
        self.tokenizer = self.model.tokenizer()
        self.max_length = length_limit(self.config, [self.model])
        with ExitStack() as stack:
            stack.enter_context(connected())
            self.team = stack.enter_context(Staff(self.config).hire(self.name))
            self.precision = precision_for(self.config, self.team)
            self.start()
            self.held = stack.pop_all()

    @abstractmethod
    def start(self) -> None: ...

    def close(self) -> None:
        self.held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scoring(Role):
    def tokenise(self, rows: Rows) -> list[Pair]:
        """The usable pairs in rows of any form that `prefray.train` reads."""
        return list(usable(self.preparer, rows))

    @cached_property
    def preparer(self) -> Preparer:
        return Preparer(self.config.data, self.tokenizer, self.max_length, cache=None)


class Trainer(Scoring):
    """The policy, on `trainer.workers` actors."""

    name = "trainer"

    def __init__(self, config: ConfigLike, *, loss: LossFunction | None = None) -> None:
        self.loss = loss
        super().__init__(load_config(config).with_own_loss(loss))

    def start(self) -> None:
        source = (self.model, self.precision, self.max_length, self.config, self.loss)
        self.ranks, self.noise = Trainers(self.team, *source), NoiseModel(self.config, None)
        self.ranks.prepare(longest_pair=2 * self.max_length)

    def step(
        self,
        pairs: Sequence[Pair],
        reference: Logps | None = None,
        learning_rate: float | None = None,
    ) -> dict[str, Any]:
        """Make one update, by default at `train.learning_rate`, and return its metrics."""
        if not pairs:
            raise PrefrayError("an update needs at least one pair")
        if not self.config.uses_reference:
            reference = np.zeros((len(pairs), 2), np.float32)
        if reference is None or np.shape(reference) != (len(pairs), 2):
            raise PrefrayError(
                "an update needs the reference's scores of its pairs, in their order"
            )
        rate = self.config.train.learning_rate if learning_rate is None else learning_rate
        indices = np.full(len(pairs), -1)
        update = self.ranks.step(pairs, reference, rate, self.noise.guide(indices, pairs))
        return update.metrics | self.noise.observe(indices, pairs, update.margins)

    def score(self, pairs: Sequence[Pair]) -> Logps:
        """A row for each pair: the chosen reply's log-probability, then the rejected one's."""
        return self.ranks.score(pairs)

    def export(self, folder: str | PathLike[str]) -> None:
        """Write the model or the adapter, with its tokenizer, to a new or empty folder."""
        target = folder_at(str(folder))
        if target.exists() and any(target.iterdir()):
            raise PrefrayError(f"{folder} is not empty; export to another folder")
        export_model(self.ranks, self.tokenizer, target)


class Reference(Scoring):
    """A frozen model, on `reference.workers` actors."""

    name = "reference"

    def start(self) -> None:
        self.load(None)

    def load(self, model: str | PathLike[str] | None) -> None:
        """Become another model, such as one that a trainer has exported. None is the config's."""
        trusted = self.config.model.trust_remote_code
        found = locate(str(model), trusted=trusted) if model else None
        found = found or locate_reference(self.config, self.model) or self.model
        refuse_other_vocabulary(found, self.model)
        become(self.team, found, self.config, self.max_length)

    def score(self, pairs: Sequence[Pair]) -> Logps:
        """A row for each pair: the chosen reply's log-probability, then the rejected one's."""
        return score_shared(self.team, pairs)


class Generating(Role):
    @property
    def settings(self) -> OnlineConfig:
        if not self.config.online:
            raise PrefrayError(f"a {self.name} takes its settings from the config's online section")
        return self.config.online


class Generator(Generating):
    """Writes replies, on `online.workers` actors."""

    name = "generator"

    def start(self) -> None:
        source = (self.tokenizer, self.max_length)
        self.writer = Writer(self.settings, self.model, *source, self.config.seed)
        self.preparer = PromptPreparer(
            self.config.data, *source, None, self.settings.max_new_tokens
        )
        start_generators(self.team, self.model, self.precision, self.max_length, self.settings)
        self.relay: Relay | None = None
        self.calls = 0

    def generate(self, prompts: Iterable[str | dict[str, Any]]) -> list[Replies]:
        """`online.samples` replies to each usable prompt: a string, or a row as in a file."""
        rows = [{"prompt": prompt} if isinstance(prompt, str) else prompt for prompt in prompts]
        read = usable(self.preparer, rows)
        asked = [prompt_at(read, index) for index in range(len(read))]
        self.calls += 1
        written = write(self.team, self.writer, asked, self.settings.samples, self.calls).result()
        return [
            Replies(p, [self.writer.text(p, s) for s in samples], [s.ended for s in samples])
            for p, samples in zip(asked, written, strict=True)
        ]

    def follow(self, trainer: Trainer) -> None:
        """Take the trainer's present weights, straight from its actors."""
        if not (self.relay and self.relay.trainers is trainer.ranks):
            self.relay = Relay(trainer.ranks, self.team, self.precision)
            self.relay.version = None
        self.relay.refresh()


class Judge(Generating):
    """Turns replies into preferences, on `online.judge.workers` actors."""

    name = "judge"

    def __init__(self, config: ConfigLike, *, judge: JudgeFunction | None = None) -> None:
        self.function = judge
        super().__init__(config)

    def start(self) -> None:
        referee = brief(self.settings.judge, self.function)
        gather(self.team.create(judge.Judge, referee, self.precision))

    def prefer(self, written: Sequence[Replies]) -> list[dict[str, Any]]:
        """Rows for `tokenise` or `prefray.train`. Ties and failed judgements give none."""
        cases = [Case(replies.prompt, replies.texts) for replies in written]
        verdicts = Shared(self.team, judge.Judge.judge, cases).result()
        if verdicts and all(verdict.failed >= verdict.asked > 0 for verdict in verdicts):
            raise PrefrayError(f"the judge failed on every reply: {verdicts[-1].error}")
        return [
            pair_record(case, choice)
            for case, verdict, replies in zip(cases, verdicts, written, strict=True)
            for choice in choose(verdict, replies.texts, replies.ended, self.settings)[0]
        ]
