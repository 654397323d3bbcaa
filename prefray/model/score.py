"""The one scoring function: groups in, a score for each reply out."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from prefray.data.groups import Group, Ids, Reply, shared_length
from prefray.model.attention import last_attention
from prefray.model.compile import Compiler
from prefray.model.feed_forward import FeedForward
from prefray.model.head import FrozenHead, TargetLogps, fusable_target_logps, split
from prefray.model.layer_norm import widen_layer_norms
from prefray.model.pack import Pack, pack, send, spread
from prefray.model.states import StateReader

HEAD_CHUNK = {"cpu": 2048, "cuda": 4096, "meta": 4096}
"""Positions that go through the output head together."""


class ScoringPath(NamedTuple):
    """What a scorer has really run. The plain path has the model's own attention."""

    attention: str = "plain"
    layers: int = 0
    compiled_layers: int = 0
    compile_failure: str | None = None


class Scorer(ABC):
    """Scores replies by their log-probability, or by the model's reward head if it has one."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.chunk = HEAD_CHUNK[self.device.type]
        self.recomputes = self.offloads = False
        self.reader: StateReader | None = None
        self.reward_head: nn.Module | None = getattr(model, "score", None)
        if self.device.type == "cpu":
            widen_layer_norms(model)

    def __call__(self, groups: Sequence[Group]) -> Tensor:
        """One score for each reply, group after group. While `reading`, it is a row."""
        if self.reward_head and not self.reader:
            at_end = partial(scored_at_its_end, padding=self.model.config.pad_token_id)
            groups = [replace(group, replies=list(map(at_end, group.replies))) for group in groups]
        lengths = [reply.length for group in groups for reply in group.replies]
        scores = self.token_scores(groups)
        owners = send([np.repeat(np.arange(len(lengths)), lengths)], self.device)
        # In fp64 the order of the additions, which a GPU does not fix, cannot show in the result.
        sums = scores.new_zeros(len(lengths), *scores.shape[1:], dtype=torch.float64)
        sums = sums.index_add(0, owners, scores.double()).float()
        if self.reader:
            sums[:, 1:] /= send([np.array(lengths)], self.device)[:, None]
        return sums

    @contextmanager
    def reading(self, stops: bool) -> Iterator[None]:
        """In the block, a reply's score is followed by its mean state at the middle layer."""
        layers = decoder_layers(self.model) or [self.model.get_input_embeddings()]
        self.reader = StateReader(layers[(len(layers) - 1) // 2], stops)
        try:
            yield
        finally:
            self.reader = None

    @abstractmethod
    def token_scores(self, groups: Sequence[Group]) -> Tensor:
        """What the head gives for each scored token, reply after reply."""

    @abstractmethod
    def cost(self, group: Group) -> int:
        """How much of a pack's token budget it takes."""

    def saving(self, groups: Sequence[Group]) -> int:
        """How much of each one's cost a pack pays only once."""
        return 0

    def packs(self, groups: Sequence[Group], budget: int, ranks: int = 1) -> list[list[int]]:
        """The numbers of each pack's replies. A group stays together if it fits."""
        numbers, saved = itertools.count(), self.saving(groups)
        parts = [part for group in groups for part in self.parts(group, budget)]
        members = [list(itertools.islice(numbers, len(part.replies))) for part, _ in parts]
        packs = spread([cost - saved for _, cost in parts], max(1, budget - saved), ranks)
        return [[number for part in pack for number in members[part]] for pack in packs]

    def parts(self, group: Group, budget: int) -> list[tuple[Group, int]]:
        """The group, or else its halves until each fits, with their costs. A pair stays whole.

        So does a long prompt whose other replies add little, since each half would repeat it.
        """
        cost, middle = self.cost(group), -(-len(group.replies) // 4) * 2
        if cost <= budget or len(group.replies) <= 2:
            return [(group, cost)]
        longest = sorted(group.replies, key=lambda reply: -len(reply.ids))[:2]
        if cost - self.cost(replace(group, replies=longest)) < min(budget, len(group.prompt) // 8):
            return [(group, cost)]
        halves = group.replies[:middle], group.replies[middle:]
        return [p for half in halves for p in self.parts(replace(group, replies=half), budget)]

    def path(self) -> ScoringPath:
        """What the last call ran."""
        return ScoringPath()

    def recompute_activations(self) -> None:
        """Keep only each layer's input from now on, and compute the rest again going backward."""
        # transformers' own switch needs training mode, which would turn dropout on.
        if not self.recomputes:
            for layer in decoder_layers(self.model):
                layer.forward = recomputed(layer.forward)
        self.recomputes = True

    def offload_activations(self) -> None:
        """Also keep each layer's input in the host's memory."""
        self.recompute_activations()
        if not self.offloads and self.device.type != "cpu":
            for layer in decoder_layers(self.model):
                layer.forward = partial(saved_on_host, layer.forward)
        self.offloads = True


class PackedScorer(Scorer):
    """The fast path: no padding, each prompt once, and only replies through the output head."""

    def __init__(self, model: PreTrainedModel, *, chunks_head: bool = True) -> None:
        super().__init__(model)
        self.decoder, self.head = split(model)
        self.chunks_head = chunks_head
        self.target_logps: Callable[[Tensor, Tensor], Tensor] = TargetLogps.apply
        self.compiler: Compiler | None = None
        layers = decoder_layers(model)
        self.feed_forwards = [
            FeedForward(layer, layer is layers[-1]) for layer in layers if hasattr(layer, "mlp")
        ]

    def offload_activations(self) -> None:
        super().offload_activations()
        for feed_forward in self.feed_forwards:
            feed_forward.in_parts = True

    def compile(self) -> None:
        """Call before `recompute_activations`, whose wrapper the compiler does not enter."""
        self.compiler = Compiler()
        for layer in decoder_layers(self.model):
            layer.forward = self.compiler(layer.forward)
        self.target_logps = self.compiler(fusable_target_logps, instead=TargetLogps.apply)

    def path(self) -> ScoringPath:
        kernels, compiled = zip(*last_attention(self.model), strict=True)
        failure = self.compiler.failure if self.compiler else None
        return ScoringPath(" and ".join(sorted(set(kernels))), len(kernels), sum(compiled), failure)

    def cost(self, group: Group) -> int:
        first, *others = (reply.ids[:-1] for reply in group.replies)
        branches = sum(len(other) - shared_length(first, other) for other in others)
        return len(group.prompt) + len(first) + branches

    def saving(self, groups: Sequence[Group]) -> int:
        """Most of what all prompts start with. Each reply still has a copy of its keys."""
        return min(shared_length(groups[0].prompt, group.prompt) for group in groups) * 3 // 4

    def token_scores(self, groups: Sequence[Group]) -> Tensor:
        packed = pack(groups, self.device)
        forward = partial(self.forward, groups, packed)
        return self.reader(forward, packed.tokens, packed.sources) if self.reader else forward()

    def forward(self, groups: Sequence[Group], packed: Pack) -> Tensor:
        tokens = packed.tokens[None]
        hidden = self.decoder(
            input_ids=tokens,
            position_ids=packed.segments.positions[None],
            # With a mask given, transformers does not search the positions for sequences.
            attention_mask=torch.ones_like(tokens, dtype=torch.bool),
            use_cache=False,
            segments=packed.segments,
        )[0]
        hidden = hidden.squeeze(0).index_select(0, packed.sources)
        if self.reward_head:
            return self.reward_head(hidden)[:, 0].float()
        targets = send([r.ids[r.scored] for group in groups for r in group.replies], self.device)
        if not self.chunks_head:
            return self.through_head(hidden, targets)
        through_head = recomputed(self.through_head) if self.recomputes else self.through_head
        if hidden.requires_grad and not any(w.requires_grad for w in self.head.parameters()):
            through_head = partial(FrozenHead.apply, self.through_head)
        count = -(-len(targets) // self.chunk)
        chunks = zip(hidden.chunk(count), targets.chunk(count), strict=True)
        return torch.cat([through_head(*chunk) for chunk in chunks])

    def through_head(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(inputs_embeds=hidden[None], use_cache=False).logits
        return self.target_logps(logits.squeeze(0), targets)


class PlainScorer(Scorer):
    """The model's own forward, on each prompt with one reply, in batches of like length."""

    def __init__(self, model: PreTrainedModel, *, padding: float) -> None:
        """`padding` is the largest share of a row that may be padding."""
        super().__init__(model)
        self.padding = padding

    def cost(self, group: Group) -> int:
        return sum(len(group.prompt) + len(reply.ids) - 1 for reply in group.replies)

    def token_scores(self, groups: Sequence[Group]) -> Tensor:
        replies = [reply for group in groups for reply in group.replies]
        rows = [np.concatenate([g.prompt, r.ids[:-1]]) for g in groups for r in g.replies]
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        logps: dict[int, Tensor] = {}
        while waiting:
            width = len(rows[waiting[0]])
            batch = waiting[: max(1, self.chunk // width)]
            batch = [index for index in batch if len(rows[index]) >= (1 - self.padding) * width]
            scored = self.forward([rows[i] for i in batch], [replies[i] for i in batch])
            logps.update(zip(batch, scored, strict=True))
            waiting = waiting[len(batch) :]
        return torch.cat([logps[index] for index in range(len(rows))])

    def forward(self, rows: list[Ids], replies: list[Reply]) -> Sequence[Tensor]:
        parts = send(rows, self.device).split([len(row) for row in rows])
        tokens = pad_sequence(list(parts), batch_first=True)
        places = [
            index * tokens.shape[1] + len(row) - len(reply.ids) + np.flatnonzero(reply.scored)
            for index, (row, reply) in enumerate(zip(rows, replies, strict=True))
        ]
        sources = send(places, self.device)

        def scores() -> Tensor:
            outputs = (self.model.base_model if self.reward_head else self.model)(
                input_ids=tokens,
                attention_mask=pad_sequence([torch.ones_like(t) for t in parts], batch_first=True),
                use_cache=False,
            )
            outputs = outputs[0] if self.reward_head else outputs.logits
            outputs = outputs.flatten(0, 1).index_select(0, sources)
            if self.reward_head:
                return self.reward_head(outputs)[:, 0].float()
            targets = send([reply.ids[reply.scored] for reply in replies], self.device)
            return TargetLogps.apply(outputs, targets)

        found = self.reader(scores, tokens, sources) if self.reader else scores()
        return found.split([len(own) for own in places])


class LockstepScorer(PlainScorer):
    """The plain path for sharded weights, where every rank must make the same number of calls."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, padding=0)
        self.chunk = 1

    def __call__(self, groups: Sequence[Group]) -> Tensor:
        """Every pack makes two calls, so one with a single reply scores it twice."""
        if sum(len(group.replies) for group in groups) > 1:
            return super().__call__(groups)
        first, second = super().__call__([*groups, *groups]).split(1)
        return first + 0 * second

    def packs(self, groups: Sequence[Group], budget: int, ranks: int = 1) -> list[list[int]]:
        return super().packs(groups, 1, ranks)


def scored_at_its_end(reply: Reply, padding: int | None) -> Reply:
    """A reward is read from the output at the last token, which predicts a further one.

    As in transformers, that is the last token that is not the model's padding.
    """
    end = len(np.trim_zeros(reply.ids != padding, "b"))
    return Reply(np.append(reply.ids[:end], reply.ids[-1]), np.arange(end + 1) == end)


def decoder_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def saved_on_host(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()):
        return function(*args, **kwargs)
