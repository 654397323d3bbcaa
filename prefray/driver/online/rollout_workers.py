"""The generators and the judges of a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from prefray.cluster.actor import Pending, gather
from prefray.cluster.scatter import ScatteredCall
from prefray.cluster.worker_group import WorkerGroup
from prefray.config import LoraConfig
from prefray.config.online import GenerationConfig, JudgeConfig
from prefray.data.prompts import Prompt
from prefray.model.load import Precision
from prefray.model.source import ModelSource
from prefray.rollout.engines.base import Sample
from prefray.rollout.judges.factory import JudgeFactory
from prefray.rollout.requests import RequestBuilder
from prefray.rollout.verdict import Case, Verdict
from prefray.spec.generation import GenerationSpec
from prefray.workers.generator import GeneratorWorker
from prefray.workers.judge import JudgeWorker


class RolloutWorkers:
    """Has the generators write replies, and the judges rank them."""

    def __init__(
        self,
        generators: WorkerGroup[GeneratorWorker],
        judges: WorkerGroup[JudgeWorker],
        spec: GenerationSpec,
        model: ModelSource,
        precision: Precision,
        gpu_room: float = 1.0,
        lora: LoraConfig | None = None,
    ) -> None:
        """Returns once the judges are ready, and the generators hold `model` with any `lora`."""
        self.generators, self.judges = generators, judges
        self.request_builder = spec.request_builder
        judging = start_judges(judges, spec.judge, precision, spec.request_builder.config.judge)
        if 0 < generators.request.gpus < 1:
            gather(judging)
        start_generators(
            generators,
            model,
            precision,
            spec.longest_sequence,
            spec.request_builder.config,
            gpu_room,
            lora,
        )
        gather(judging)
        self.engine: str = generators.actors[0].call(attrgetter("engine_name")).result()

    def write(
        self, prompts: Sequence[Prompt], samples: int, *occasion: int
    ) -> ScatteredCall[list[Sample]]:
        return write(self.generators, self.request_builder, prompts, samples, *occasion)

    def judge(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[Sample]]
    ) -> tuple[list[Case], ScatteredCall[Verdict]]:
        cases = [
            Case(prompt, [self.request_builder.text(prompt, sample) for sample in samples])
            for prompt, samples in zip(prompts, replies, strict=True)
        ]
        return cases, ScatteredCall(self.judges.actors, JudgeWorker.judge, cases)


def start_judges(
    workers: WorkerGroup[JudgeWorker],
    judge_factory: JudgeFactory,
    precision: Precision,
    settings: JudgeConfig,
) -> list[Pending[None]]:
    """The user's code has a time limit, unlike a classifier, which may have to be downloaded."""
    calls = workers.create(JudgeWorker, judge_factory, precision)
    if settings.type == "classifier":
        return calls
    return [replace(call, timeout=workers.actors[0].timeout) for call in calls]


def start_generators(
    workers: WorkerGroup[GeneratorWorker],
    model: ModelSource,
    precision: Precision,
    max_length: int,
    settings: GenerationConfig,
    gpu_room: float = 1.0,
    lora: LoraConfig | None = None,
) -> None:
    workers.refuse_unseen(model.folders, "the model")
    if 0 < workers.request.gpus < 1:
        for actor in workers.actors:  # vLLM measures a shared GPU, on which nothing else may load.
            actor.create(
                GeneratorWorker,
                model,
                precision,
                max_length,
                settings,
                gpu_room / len(workers.actors),
                lora,
            ).result()
    else:
        gather(workers.create(GeneratorWorker, model, precision, max_length, settings, None, lora))


def write(
    workers: WorkerGroup[GeneratorWorker],
    request_builder: RequestBuilder,
    prompts: Sequence[Prompt],
    samples: int,
    *occasion: int,
) -> ScatteredCall[list[Sample]]:
    generate = partial(GeneratorWorker.generate, sampling=request_builder.sampling)
    return ScatteredCall(
        workers.actors, generate, request_builder.requests(prompts, samples, *occasion)
    )
