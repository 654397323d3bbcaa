"""The generators and the judges of a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from prefray.cluster.actor import Pending, gather
from prefray.cluster.share import Shared
from prefray.cluster.team import Team
from prefray.config.online import GenerationConfig, JudgeConfig
from prefray.data.prompts import Prompt
from prefray.driver.online.plan import Generation
from prefray.model.load import Precision
from prefray.model.locate import Located
from prefray.online.engines.base import Sample
from prefray.online.judges.brief import Brief
from prefray.online.verdict import Case, Verdict
from prefray.online.writer import Writer
from prefray.roles.generator import Generator
from prefray.roles.judge import Judge


class Panel:
    """Has the generators write replies, and the judges rank them."""

    def __init__(
        self,
        generators: Team[Generator],
        judges: Team[Judge],
        plan: Generation,
        model: Located,
        precision: Precision,
        gpu_room: float = 1.0,
    ) -> None:
        """Returns once the judges are ready, and the generators hold `model`."""
        self.generators, self.judges, self.writer = generators, judges, plan.writer
        judging = start_judges(judges, plan.judge, precision, plan.writer.config.judge)
        if 0 < generators.request.gpus < 1:
            gather(judging)
        start_generators(
            generators, model, precision, plan.longest_row, plan.writer.config, gpu_room
        )
        gather(judging)
        self.engine: str = generators.actors[0].call(attrgetter("engine_name")).result()

    def write(
        self, prompts: Sequence[Prompt], samples: int, *occasion: int
    ) -> Shared[list[Sample]]:
        return write(self.generators, self.writer, prompts, samples, *occasion)

    def judge(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[Sample]]
    ) -> tuple[list[Case], Shared[Verdict]]:
        cases = [
            Case(prompt, [self.writer.text(prompt, sample) for sample in samples])
            for prompt, samples in zip(prompts, replies, strict=True)
        ]
        return cases, Shared(self.judges, Judge.judge, cases)


def start_judges(
    team: Team[Judge], brief: Brief, precision: Precision, settings: JudgeConfig
) -> list[Pending[None]]:
    """The user's code has a time limit, unlike a classifier, which may have to be downloaded."""
    calls = team.create(Judge, brief, precision)
    if settings.type == "classifier":
        return calls
    return [replace(call, timeout=team.actors[0].timeout) for call in calls]


def start_generators(
    team: Team[Generator],
    model: Located,
    precision: Precision,
    max_length: int,
    settings: GenerationConfig,
    gpu_room: float = 1.0,
) -> None:
    team.refuse_unseen(model.folders, "the model")
    if 0 < team.request.gpus < 1:
        for actor in team.actors:  # vLLM measures a shared GPU, on which nothing else may load.
            actor.create(
                Generator, model, precision, max_length, settings, gpu_room / len(team.actors)
            ).result()
    else:
        gather(team.create(Generator, model, precision, max_length, settings))


def write(
    team: Team[Generator], writer: Writer, prompts: Sequence[Prompt], samples: int, *occasion: int
) -> Shared[list[Sample]]:
    generate = partial(Generator.generate, sampling=writer.sampling)
    return Shared(team, generate, writer.requests(prompts, samples, *occasion))
