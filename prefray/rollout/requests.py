"""Between prompts and an engine: what to ask for, and how to read what comes back."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from transformers import GenerationConfig as ModelDefaults
from transformers import PreTrainedTokenizerBase

from prefray.config.online import GenerationConfig
from prefray.data.preference import common
from prefray.data.prompts import Prompt
from prefray.data.render import Renderer
from prefray.model.source import ModelSource
from prefray.rollout.engines.base import Request, Sample, Sampling

CONTEXT_TOKENS = 8


class RequestBuilder:
    """Turns prompts into requests for an engine, and its samples into text."""

    def __init__(
        self,
        config: GenerationConfig,
        model: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        seed: int,
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.max_length, self.seed = max_length, seed
        self.sampling = Sampling(stop_ids(model, tokenizer), config.temperature, config.top_p)

    def requests(self, prompts: Sequence[Prompt], samples: int, *occasion: int) -> list[Request]:
        """Each reply's seed comes from the run's, the occasion, and its place in the batch."""
        entropy = np.random.SeedSequence(self.seed, spawn_key=occasion)
        seeds = entropy.generate_state(len(prompts) * samples, np.uint64) >> np.uint64(1)
        return [
            Request(p.ids, min(self.config.max_new_tokens, self.max_length - len(p.ids)), own)
            for p, own in zip(prompts, seeds.reshape(-1, samples).tolist(), strict=True)
        ]

    def text(self, prompt: Prompt, sample: Sample) -> str:
        """Raw text is decoded after its prompt: alone, it can lose the space it starts with."""
        before = [] if prompt.chat else prompt.ids[-CONTEXT_TOKENS:].tolist()
        ids = sample.ids[: -1 if sample.ended else None].tolist()
        start, whole = (
            self.tokenizer.decode(x, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for x in (before, before + ids)
        )
        return whole[len(common(start, whole)) :]


def stop_ids(model: ModelSource, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """The markers that offline replies end with, and any others that the model comes with."""
    render = Renderer(tokenizer)
    stops = tokenizer.convert_tokens_to_ids([render.eos, render.turn_end or render.eos])
    with suppress(OSError, ValueError):
        own = ModelDefaults.from_pretrained(model.name, revision=model.commit).eos_token_id
        stops += [own] if isinstance(own, int) else own or []
    return tuple(sorted(set(stops)))
