"""The generators and the judges of a run."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from prefray.cluster.actor import gather
from prefray.cluster.team import Team
from prefray.data.prompts import Prompt
from prefray.driver.online.plan import Generation
from prefray.driver.online.share import Shared
from prefray.model.load import Precision
from prefray.model.locate import Located
from prefray.online.engines.base import Sample
from prefray.online.verdict import Case, Verdict
from prefray.roles.generator import Generator
from prefray.roles.judge import Judge


class Panel:
    def __init__(
        self,
        generators: Team[Generator],
        judges: Team[Judge],
        plan: Generation,
        model: Located,
        precision: Precision,
    ) -> None:
        """Returns once the judges are ready, and the generators hold `model`."""
        self.generators, self.judges, self.writer = generators, judges, plan.writer
        generators.refuse_unseen(model.folders, "the model")
        judging = judges.create(Judge, plan.judge, precision)
        settings = (model, precision, plan.longest_row, plan.writer.config)
        if 0 < generators.request.gpus < 1:
            gather(judging)
            for actor in generators.actors:  # vLLM measures the GPU, which must hold still.
                actor.create(Generator, *settings, shares_gpu=True).result()
        else:
            gather(judging + generators.create(Generator, *settings))
        self.engine: str = generators.actors[0].call(attrgetter("engine_name")).result()

    def write(
        self, prompts: Sequence[Prompt], samples: int, *occasion: int
    ) -> Shared[list[Sample]]:
        generate = partial(Generator.generate, sampling=self.writer.sampling)
        return Shared(self.generators, generate, self.writer.requests(prompts, samples, *occasion))

    def judge(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[Sample]]
    ) -> tuple[list[Case], Shared[Verdict]]:
        cases = [
            Case(prompt, [self.writer.text(prompt, sample) for sample in samples])
            for prompt, samples in zip(prompts, replies, strict=True)
        ]
        return cases, Shared(self.judges, Judge.judge, cases)
