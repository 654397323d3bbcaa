"""What a run needs in order to generate replies and have them judged."""

from dataclasses import dataclass

import numpy as np

from prefray.cluster.connect import has_cluster
from prefray.config.online import GenerationConfig
from prefray.data.pairset import PairSet
from prefray.data.prompts import Prompt, prompt_at
from prefray.rollout.judges.factory import JudgeFactory, judge_factory
from prefray.rollout.judges.function import JudgeFunction
from prefray.rollout.requests import RequestBuilder
from prefray.spec.models import Models
from prefray.workers.generator import choose_engine


@dataclass(frozen=True)
class GenerationSpec:
    """How to ask for replies, who judges them, and the prompts of the win rate."""

    request_builder: RequestBuilder
    judge: JudgeFactory
    held_out: list[Prompt]
    longest_prompt: int

    @property
    def longest_sequence(self) -> int:
        builder = self.request_builder
        return min(builder.max_length, self.longest_prompt + builder.config.max_new_tokens)


def prepare_generation(
    config: GenerationConfig,
    models: Models,
    seed: int,
    judge: JudgeFunction | None,
    held_out: PairSet | None,
    train: PairSet | None = None,
) -> GenerationSpec:
    """Both sets hold prompts. Only an online run has some to train on."""
    if not has_cluster():  # A cluster's nodes may have a vLLM that this machine lacks.
        choose_engine(config)
    prompts = distinct(held_out, config.eval_prompts) if held_out else []
    lengths = [len(prompt.ids) for prompt in prompts]
    lengths.append(int(train.column("prompt_length").max()) if train else 0)
    builder = RequestBuilder(config, models.policy, models.tokenizer, models.max_length, seed)
    return GenerationSpec(builder, judge_factory(config.judge, judge), prompts, max(lengths))


def distinct(prompts: PairSet, limit: int) -> list[Prompt]:
    """Each prompt once. If there are too many, some from all over the set."""
    firsts = np.sort(np.unique(prompts.column("prompt_key"), return_index=True)[1])
    places = np.linspace(0, len(firsts), min(limit, len(firsts)), endpoint=False).astype(int)
    return [prompt_at(prompts, index) for index in firsts[places]]
