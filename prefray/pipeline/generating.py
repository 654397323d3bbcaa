"""The generator and the judge."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prefray.cluster.actor import gather
from prefray.cluster.share import Shared
from prefray.config import ConfigLike
from prefray.config.online import OnlineConfig
from prefray.data.prompts import Prompt, PromptPreparer, prompt_at
from prefray.data.sources import from_python
from prefray.driver.online.panel import start_generators, write
from prefray.driver.online.relay import Relay
from prefray.driver.signals import deferred
from prefray.errors import PrefrayError
from prefray.online.judges.brief import brief
from prefray.online.judges.function import JudgeFunction
from prefray.online.pairing import choose
from prefray.online.records import pair_record
from prefray.online.verdict import Case
from prefray.online.writer import Writer
from prefray.pipeline.role import Role, usable
from prefray.pipeline.scoring import Trainer
from prefray.roles import judge


class Replies(NamedTuple):
    prompt: Prompt
    texts: list[str]
    ended: list[bool]
    """False for a reply that was cut at the length limit."""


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
        self.refuse_closed()
        given = from_python(prompts, "prompts").data
        rows = [{"prompt": prompt} if isinstance(prompt, str) else prompt for prompt in given]
        read = usable(self.preparer, rows)
        asked = [prompt_at(read, index) for index in range(len(read))]
        self.calls += 1
        written = write(self.team, self.writer, asked, self.settings.samples, self.calls).result()
        return [
            Replies(p, [self.writer.text(p, s) for s in samples], [s.ended for s in samples])
            for p, samples in zip(asked, written, strict=True)
        ]

    @deferred()
    def follow(self, trainer: Trainer) -> None:
        """Take the trainer's present weights, straight from its actors."""
        self.refuse_closed()
        trainer.refuse_closed()
        if not (self.relay and self.relay is trainer.relay):
            self.relay = trainer.relay = Relay(trainer.ranks, self.team, self.precision)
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
        self.refuse_closed()
        cases = [Case(replies.prompt, replies.texts) for replies in written]
        verdicts = Shared(self.team, judge.Judge.judge, cases).result()
        if verdicts and all(verdict.failed >= verdict.asked > 0 for verdict in verdicts):
            raise PrefrayError(f"the judge failed on every reply: {verdicts[-1].error}")
        return [
            pair_record(case, choice)
            for case, verdict, replies in zip(cases, verdicts, written, strict=True)
            for choice in choose(verdict, replies.texts, replies.ended, self.settings)[0]
        ]
