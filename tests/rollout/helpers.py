"""Requests and prompts for the tests of online training, and an oracle for the engines."""

import numpy as np
import torch

from prefray.config import DataConfig
from prefray.data.prompts import Prompt, PromptPreparer, prompt_at
from prefray.rollout.engines.base import Request
from tests.helpers import VOCABULARY, make_tokenizer, user

VLLM_SHAPE = {"hidden_size": 128, "tie_word_embeddings": True}
"""vLLM's attention takes heads that are 32 wide or more."""


def random_requests(lengths, samples=3, max_tokens=6, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Request(
            rng.integers(4, VOCABULARY, length, dtype=np.int32),
            max_tokens,
            rng.integers(1 << 60, size=samples).tolist(),
        )
        for length in lengths
    ]


@torch.no_grad()
def largest_error(model, requests, replies):
    """Of an engine's log-probabilities, against each sequence alone in the model's own forward."""
    errors = []
    for request, samples in zip(requests, replies, strict=True):
        for sample in samples:
            ids = torch.from_numpy(np.concatenate([request.prompt, sample.ids])).long()
            logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0].float()
            own = logits.log_softmax(1).gather(1, ids[1:, None])[len(request.prompt) - 1 :, 0]
            errors.append(np.abs(own.numpy() - sample.logps).max())
    return max(errors)


def ids_of(replies):
    return [[sample.ids.tolist() for sample in samples] for samples in replies]


def make_prompt(text, chat=False, **source):
    messages = [user(text)] if isinstance(text, str) else text
    return Prompt(0, np.array([5], np.int32), messages, chat, {}, source)


def read_prompts(source, tokenizer=None, max_new_tokens=8, cache=None, **settings):
    """The prompts, and all that was read."""
    rows = source if isinstance(source, list) else None
    config = DataConfig(train=None if rows is not None else source, **settings)
    preparer = PromptPreparer(
        config, tokenizer or make_tokenizer(), config.max_length, cache, max_new_tokens
    )
    read = preparer.read(config.train, "train", rows)
    return [prompt_at(read.pairs, index) for index in range(len(read.pairs))], read


def letters(prompts, replies):
    """A judge that a tiny model can learn to please, and that seldom ties."""
    return [sum(map(str.isalpha, reply)) + sum(reply.encode()) % 97 / 100 for reply in replies]
