"""The one scoring function: pairs in, summed log-probabilities out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from prefray.data.pairs import Family, Ids, Pair, Reply, families, shared_length
from prefray.model.attention import last_attention
from prefray.model.compile import Compiler
from prefray.model.head import TargetLogps, split
from prefray.model.pack import pack, send, spread

HEAD_CHUNK = {"cpu": 2048, "cuda": 4096}
"""Positions that go through the output head together."""


class ScoringPath(NamedTuple):
    """What a scorer has really run. The plain path has the model's own attention."""

    attention: str = "plain"
    layers: int = 0
    compiled_layers: int = 0
    compile_failure: str | None = None


class Scorer(ABC):
    """Turns pairs into log-probabilities with a model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.chunk = HEAD_CHUNK[self.device.type]
        self.recomputes = False

    def __call__(self, pairs: Sequence[Pair]) -> Tensor:
        """A row for each pair: the chosen reply's log-probability, then the rejected one's."""
        groups = families(pairs)
        lengths: list[int] = []
        places = np.empty((len(pairs), 2), np.int64)
        for family in groups:
            places[list(family.members)] = np.add(list(family.members.values()), len(lengths))
            lengths += [int(reply.scored.sum()) for reply in family.replies]
        logps = self.token_logps(groups)
        owners = send([np.repeat(np.arange(len(lengths)), lengths)], self.device)
        # In fp64 the order of the additions, which a GPU does not fix, cannot show in the result.
        sums = logps.new_zeros(len(lengths), dtype=torch.float64)
        return sums.index_add(0, owners, logps.double())[send([places], self.device)].float()

    @abstractmethod
    def token_logps(self, pairs: Sequence[Pair | Family]) -> Tensor:
        """The log-probability of each scored token, reply after reply."""

    @abstractmethod
    def cost(self, pair: Pair | Family) -> int:
        """How much of a pack's token budget it takes."""

    def saving(self, pairs: Sequence[Pair]) -> int:
        """How much of each one's cost a pack pays only once."""
        return 0

    def packs(self, pairs: Sequence[Pair], budget: int, ranks: int = 1) -> list[list[int]]:
        """The indices of each pack's pairs. A family stays together if it fits."""
        units: list[tuple[list[int], int]] = []
        saved = self.saving(pairs)
        for family in families(pairs):
            if (cost := self.cost(family)) <= budget:
                units.append((list(family.members), cost))
            else:
                units += [([index], self.cost(pairs[index])) for index in family.members]
        packs = spread([cost - saved for _, cost in units], max(1, budget - saved), ranks)
        return [[index for unit in members for index in units[unit][0]] for members in packs]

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


class PackedScorer(Scorer):
    """The fast path: no padding, each prompt once, and only replies through the output head."""

    def __init__(self, model: PreTrainedModel, *, chunks_head: bool = True) -> None:
        super().__init__(model)
        self.decoder, self.head = split(model)
        self.chunks_head = chunks_head
        self.target_logps: Callable[[Tensor, Tensor], Tensor] = TargetLogps.apply
        self.compiler: Compiler | None = None

    def compile(self) -> None:
        """Call before `recompute_activations`, whose wrapper the compiler does not enter."""
        self.compiler = Compiler()
        for layer in decoder_layers(self.model):
            layer.forward = self.compiler(layer.forward)
        self.target_logps = self.compiler(fusable_target_logps, instead=TargetLogps.apply)

    def path(self) -> ScoringPath:
        kernels, compiled = zip(*last_attention(self.model), strict=True)
        failure = self.compiler and self.compiler.failure
        return ScoringPath(" and ".join(sorted(set(kernels))), len(kernels), sum(compiled), failure)

    def cost(self, pair: Pair | Family) -> int:
        first, *others = (reply.ids[:-1] for reply in pair.replies)
        branches = sum(len(other) - shared_length(first, other) for other in others)
        return len(pair.prompt) + len(first) + branches

    def saving(self, pairs: Sequence[Pair]) -> int:
        """Most of what all prompts start with. Each reply still has a copy of its keys."""
        return min(shared_length(pairs[0].prompt, pair.prompt) for pair in pairs) * 3 // 4

    def token_logps(self, pairs: Sequence[Pair | Family]) -> Tensor:
        packed = pack(pairs, self.device)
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
        targets = send([r.ids[r.scored] for pair in pairs for r in pair.replies], self.device)
        if not self.chunks_head:
            return self.through_head(hidden, targets)
        through_head = recomputed(self.through_head) if self.recomputes else self.through_head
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

    def cost(self, pair: Pair | Family) -> int:
        return sum(len(pair.prompt) + len(reply.ids) - 1 for reply in pair.replies)

    def token_logps(self, pairs: Sequence[Pair | Family]) -> Tensor:
        replies = [reply for pair in pairs for reply in pair.replies]
        rows = [np.concatenate([p.prompt, r.ids[:-1]]) for p in pairs for r in p.replies]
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
        tokens = send(rows, self.device).split([len(row) for row in rows])
        logits = self.model(
            input_ids=pad_sequence(list(tokens), batch_first=True),
            attention_mask=pad_sequence([torch.ones_like(t) for t in tokens], batch_first=True),
            use_cache=False,
        ).logits
        sources = [
            index * logits.shape[1] + len(row) - len(reply.ids) + np.flatnonzero(reply.scored)
            for index, (row, reply) in enumerate(zip(rows, replies, strict=True))
        ]
        logits = logits.flatten(0, 1).index_select(0, send(sources, self.device))
        targets = send([reply.ids[reply.scored] for reply in replies], self.device)
        return TargetLogps.apply(logits, targets).split([len(places) for places in sources])


class LockstepScorer(PlainScorer):
    """The plain path for sharded weights, where every rank must make the same number of calls."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, padding=0)
        self.chunk = 1

    def packs(self, pairs: Sequence[Pair], budget: int, ranks: int = 1) -> list[list[int]]:
        return super().packs(pairs, 1, ranks)


def fusable_target_logps(logits: Tensor, targets: Tensor) -> Tensor:
    """`TargetLogps`, written so that the compiler makes one pass over the logits each way."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    wide = logits.float()
    return wide.where(is_target, 0).sum(1) - wide.logsumexp(1)


def decoder_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
