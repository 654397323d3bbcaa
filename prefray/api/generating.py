"""The generator and the judge."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prefray.api.role import Role, usable
from prefray.api.scoring import Trainer
from prefray.cluster.actor import gather
from prefray.cluster.scatter import ScatteredCall
from prefray.config import ConfigLike
from prefray.config.online import OnlineConfig
from prefray.data.prompts import Prompt, PromptPreparer, prompt_at
from prefray.data.sources import from_python
from prefray.driver.online.rollout_workers import start_generators, start_judges, write
from prefray.driver.online.weight_sync import WeightSync
from prefray.driver.signals import deferred
from prefray.errors import PrefrayError
from prefray.rollout.judges.factory import judge_factory
from prefray.rollout.judges.function import JudgeFunction
from prefray.rollout.pairing import choose
from prefray.rollout.records import pair_record
from prefray.rollout.requests import RequestBuilder
from prefray.rollout.verdict import Case
from prefray.workers.judge import JudgeWorker


class Replies(NamedTuple):
    """What the generator wrote for one prompt."""

    prompt: Prompt
    texts: list[str]
    ended: list[bool]
    """False for a reply that was cut at the length limit."""


class OnlineRole(Role):
    """A role that takes its settings from the `online` section."""

    @property
    def settings(self) -> OnlineConfig:
        if not self.config.online:
            raise PrefrayError(f"a {self.name} takes its settings from the config's online section")
        return self.config.online


class Generator(OnlineRole):
    """Writes replies, on `online.workers` actors."""

    name = "generator"

    def start(self) -> None:
        source = (self.tokenizer, self.max_length)
        self.request_builder = RequestBuilder(self.settings, self.model, *source, self.config.seed)
        self.preparer = PromptPreparer(
            self.config.data, *source, None, self.settings.max_new_tokens
        )
        start_generators(self.workers, self.model, self.precision, self.max_length, self.settings)
        self.weight_sync: WeightSync | None = None
        self.calls = 0

    def generate(self, prompts: Iterable[str | dict[str, Any]]) -> list[Replies]:
        """`online.samples` replies to each usable prompt: a string, or a row as in a file."""
        self.refuse_closed()
        given = from_python(prompts, "prompts").data
        rows = [{"prompt": prompt} if isinstance(prompt, str) else prompt for prompt in given]
        read = usable(self.preparer, rows)
        asked = [prompt_at(read, index) for index in range(len(read))]
        self.calls += 1
        written = write(
            self.workers, self.request_builder, asked, self.settings.samples, self.calls
        ).result()
        return [
            Replies(
                p, [self.request_builder.text(p, s) for s in samples], [s.ended for s in samples]
            )
            for p, samples in zip(asked, written, strict=True)
        ]

    @deferred()
    def follow(self, trainer: Trainer) -> None:
        """Take the trainer's present weights, straight from its actors."""
        self.refuse_closed()
        trainer.refuse_closed()
        if not (self.weight_sync and self.weight_sync is trainer.weight_sync):
            self.weight_sync = trainer.weight_sync = WeightSync(
                trainer.ranks, self.workers, self.precision
            )
            self.weight_sync.version = None
        self.weight_sync.refresh()


class Judge(OnlineRole):
    """Turns replies into preferences, on `online.judge.workers` actors."""

    name = "judge"

    def __init__(self, config: ConfigLike, *, judge: JudgeFunction | None = None) -> None:
        self.function = judge
        super().__init__(config)

    def start(self) -> None:
        factory = judge_factory(self.settings.judge, self.function)
        gather(start_judges(self.workers, factory, self.precision, self.settings.judge))

    def prefer(self, written: Sequence[Replies]) -> list[dict[str, Any]]:
        """Rows for `tokenise` or `prefray.train`. Ties and failed judgements give none."""
        self.refuse_closed()
        cases = [Case(replies.prompt, replies.texts) for replies in written]
        verdicts = ScatteredCall(self.workers.actors, JudgeWorker.judge, cases).result()
        if verdicts and all(verdict.failed >= verdict.asked > 0 for verdict in verdicts):
            raise PrefrayError(f"the judge failed on every reply: {verdicts[-1].error}")
        return [
            pair_record(case, choice)
            for case, verdict, replies in zip(cases, verdicts, written, strict=True)
            for choice in choose(verdict, replies.texts, replies.ended, self.settings)[0]
        ]
