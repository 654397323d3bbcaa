"""The transformers engine: batched, with each prompt computed once for all its replies."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prefray.data.groups import Ids
from prefray.errors import PrefrayError, explained
from prefray.model.export import Weights
from prefray.model.lora import is_adapted
from prefray.model.probe import InFp32, agree
from prefray.rollout.engines.base import Engine, Request, Sample, Sampling
from prefray.rollout.engines.decode import Cached, Decoding, Uncached
from prefray.rollout.engines.draw import draw
from prefray.rollout.engines.tune import tune, widen_attention

type Start = Callable[[Sequence[Ids]], Decoding]
PROMPT_STRIDE = 32
CPU_CACHE_BYTES = 2 << 30
GPU_CACHE_SHARE = 0.15
IDLE_SHARE = 1 / 8
"""Finished rows are dropped once they make up this much of a batch, since that copies the rest."""


class TransformersEngine(Engine):
    """Samples with the model's own code, on any device."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.start = model, fastest_decoding(model)
        self.as_loaded = dict(model.named_parameters(remove_duplicate=False))
        tune(model)
        trial = [Request(np.zeros(2, np.int32), 2, [0])]
        widen_attention(model, partial(write, self.start, trial, Sampling(())))
        self.wave_tokens = cache_budget(model.device) // cache_bytes_per_token(model)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        replies: dict[int, list[Sample]] = {}
        for wave in waves(requests, self.wave_tokens):
            with explained("the generator is out of memory", torch.OutOfMemoryError):
                written = write(self.start, [requests[index] for index in wave], sampling)
            replies.update(zip(wave, written, strict=True))
        return [replies[index] for index in range(len(requests))]

    @torch.no_grad()
    def update(self, buckets: Iterable[Weights], version: int) -> None:
        for name, weight in self.as_loaded.items():  # Tie again what the last update untied.
            assign(self.model, name, weight)
        own = self.model.state_dict(keep_vars=True)
        frozen = is_adapted(self.model)
        stale = {
            w: name for name, w in self.model.named_parameters() if w.requires_grad or not frozen
        }
        written: set[Tensor] = set()
        for bucket in buckets:
            for name, weight in bucket.items():
                if own[name] in written:  # It was tied, and an adapter has changed one of its uses.
                    own[name] = nn.Parameter(torch.empty_like(own[name]), requires_grad=False)
                    assign(self.model, name, own[name])
                written.add(own[name].copy_(weight))
                stale.pop(own[name], None)
        if stale:
            raise PrefrayError(f"the weights of version {version} lack {min(stale.values())}")
        tune(self.model, trained_only=frozen)

    def sleep(self) -> None:
        torch.cuda.empty_cache()


def assign(model: nn.Module, name: str, weight: Tensor) -> None:
    path, _, part = name.rpartition(".")
    setattr(model.get_submodule(path), part, weight)


@torch.inference_mode()
def write(start: Start, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
    """Sample the replies to one wave of requests, whose longest prompt comes first."""
    decoding = start([request.prompt for request in requests])
    device = decoding.logits.device
    owners = [index for index, request in enumerate(requests) for _ in request.seeds]
    limits = torch.tensor([requests[owner].max_tokens for owner in owners], device=device)
    longest = int(limits.max())
    numbers = [np.random.default_rng(seed).random(longest) for r in requests for seed in r.seeds]
    uniforms = torch.from_numpy(np.stack(numbers)).to(device)
    ids, logps = (torch.zeros_like(uniforms, dtype=kind) for kind in (torch.long, torch.float32))
    lengths = torch.zeros_like(limits)
    stops = torch.tensor(sampling.stops, dtype=torch.long, device=device)

    decoding.keep(torch.tensor(owners, device=device))
    rows = torch.arange(len(owners), device=device)
    running = torch.ones_like(rows, dtype=torch.bool)
    for column in range(longest):
        tokens, logps[rows, column] = draw(decoding.logits, uniforms[rows, column], sampling)
        ids[rows, column] = tokens
        lengths[rows] += running
        running &= ~torch.isin(tokens, stops) & (limits[rows] > column + 1)
        if not (count := int(running.sum())):
            break
        if count <= (1 - IDLE_SHARE) * len(rows):
            kept = running.nonzero()[:, 0]
            decoding.keep(kept)
            rows, running, tokens = rows[kept], running[kept], tokens[kept]
        decoding.feed(tokens, running)

    table = zip(ids.int().cpu().numpy(), logps.cpu().numpy(), lengths.tolist(), strict=True)
    samples = (Sample(i[:n], p[:n], int(i[n - 1]) in sampling.stops) for i, p, n in table)
    return [list(itertools.islice(samples, len(request.seeds))) for request in requests]


def waves(requests: Sequence[Request], budget: int) -> Iterator[list[int]]:
    """Group the requests by length, so that each group's keys and values fit in `budget` tokens."""
    wave: list[int] = []
    for index in sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt)):
        members = [requests[member] for member in (*wave, index)]
        width = len(members[0].prompt) + max(member.max_tokens for member in members)
        if wave and width * sum(len(member.seeds) for member in members) > budget:
            yield wave
            wave = []
        wave.append(index)
    if wave:
        yield wave


def cache_budget(device: torch.device) -> int:
    """Not what happens to be free: the batches sway the rounding, and a rerun must not differ."""
    if device.type == "cuda":
        return int(GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return CPU_CACHE_BYTES


def cache_bytes_per_token(model: PreTrainedModel) -> int:
    shape = model.config.get_text_config()
    width = shape.hidden_size
    if heads := getattr(shape, "num_key_value_heads", None):
        width = heads * (getattr(shape, "head_dim", None) or width // shape.num_attention_heads)
    itemsize = 4 if model.device.type == "cpu" else model.dtype.itemsize
    return 2 * width * shape.num_hidden_layers * itemsize


def fastest_decoding(model: PreTrainedModel) -> Start:
    """The fastest way that gives what the model's plain forward gives.

    A layer with a running state cannot let rows join late, and some models take no padding.
    """
    random = np.random.default_rng(0)
    vocabulary = min(model.config.get_text_config().vocab_size, 1000)
    prompts = [random.integers(vocabulary, size=length, dtype=np.int32) for length in (9, 2)]

    @torch.inference_mode()
    def logps(start: Start) -> torch.Tensor:
        with InFp32():
            decoding = start(prompts)
            rows = torch.tensor([1, 0], device=model.device)
            decoding.keep(rows)
            decoding.feed(rows + 5, rows >= 0)
            return decoding.logits.float().log_softmax(1)

    expected = logps(partial(Uncached, model))
    for probed, stride in [(5, PROMPT_STRIDE), (sys.maxsize, sys.maxsize)]:
        with suppress(Exception):  # Whatever the model's code makes of a cache, it runs without.
            if agree(logps(partial(Cached, model, stride=probed)), expected):
                return partial(Cached, model, stride=stride)
    return partial(Uncached, model)
