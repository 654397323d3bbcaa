"""What the trainer and the reference share: a model that scores groups within a token budget."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from prefray.data.groups import Group, Scores, select_each
from prefray.errors import NeedsChange, UpdateRefused
from prefray.model.memory import LARGEST_PACK, MemoryPlan, OutOfMemory
from prefray.model.oom import is_out_of_memory, memory_sizes
from prefray.model.score import PackedScorer, Scorer, ScoringPath

type Packs = list[list[int]]
"""For each forward pass, the numbers of its replies."""
type Backward = Callable[[Tensor, list[int]], None]
"""Gets a pack's scores and the numbers of its replies. Filler has a score and no number."""


class PackTooLarge(Exception):
    """Memory ran out on a pack of these groups."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups


class ScoringWorker:
    """Scores groups in packs, and in smaller ones once memory has run out."""

    rank, ranks = 0, 1
    retries = True
    """Whether it can go on by itself when memory runs out."""

    def __init__(self, scorer: Scorer, why_plain: str | None) -> None:
        self.scorer, self.why_plain = scorer, why_plain
        self.forward: Callable[[Sequence[Group]], Tensor] = scorer
        self.tokens_per_pack = LARGEST_PACK[scorer.device.type]

    def plain_path_reason(self) -> str | None:
        """Why this model cannot take the fast path, or None if it does."""
        return self.why_plain

    def path(self) -> ScoringPath:
        return self.scorer.path()

    def apply_plan(self, plan: MemoryPlan, compile: bool = True) -> None:
        if compile and self.scorer.device.type == "cuda" and isinstance(self.scorer, PackedScorer):
            self.scorer.compile()
        self.set_plan(plan)

    def set_plan(self, plan: MemoryPlan) -> None:
        self.tokens_per_pack = plan.tokens_per_pack
        if plan.offload:
            self.scorer.offload_activations()
        elif plan.recompute:
            self.scorer.recompute_activations()

    @property
    def memory_plan(self) -> MemoryPlan:
        return MemoryPlan(self.tokens_per_pack, self.scorer.recomputes, self.scorer.offloads)

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> Scores:
        """One score for each reply, group after group."""
        return self.within_memory(lambda: self.run(groups, self.packs(groups))).numpy()

    def read(self, groups: Sequence[Group], scored: bool = True) -> Scores:
        """A row for each reply: its score if it is `scored`, and then its pooled hidden state."""
        with self.scorer.reading(stops=self.retries and not scored):  # Ranks must stay in step.
            return self.score(groups)

    def packs(self, groups: Sequence[Group]) -> Packs:
        return self.scorer.packs(groups, self.tokens_per_pack, self.ranks)

    def run(
        self, groups: Sequence[Group], packs: Packs, backward: Backward | None = None
    ) -> Tensor:
        """Do this rank's packs, and return every reply's score on the CPU.

        Nothing waits for the device until the last pack has been queued.
        """
        done, parts = [], []
        own_packs = packs[self.rank :: self.ranks]
        for numbers, selected in zip(own_packs, select_each(groups, own_packs), strict=True):
            # Ranks exchange weights in step, so one without a pack still has to work.
            packed = selected or [self.filler(groups)]
            try:
                own = self.forward(packed)
                if backward:
                    backward(own, numbers)
            except Exception as error:
                if is_out_of_memory(error):
                    raise PackTooLarge(packed) from None
                raise
            done += numbers
            parts.append(own.detach()[: len(numbers)])
        scores = torch.zeros(sum(len(group.replies) for group in groups), *parts[0].shape[1:])
        scores[done] = torch.cat(parts).cpu()
        if self.ranks > 1:
            dist.all_reduce(scores)
        return scores

    def filler(self, groups: Sequence[Group]) -> Group:
        single = (replace(group, replies=group.replies[:1]) for group in groups)
        return min(single, key=self.scorer.cost)

    def within_memory(self, work: Callable[[], Tensor]) -> Tensor:
        """If memory runs out, start the work again with less in memory at once."""
        while True:
            try:
                return work()
            except PackTooLarge as error:
                failed = error.groups
            # Only out here has the traceback let go of the failed attempt's tensors.
            self.use_less_memory(failed)

    def use_less_memory(self, failed: Sequence[Group]) -> None:
        tokens = sum(map(self.scorer.cost, failed))
        plan = self.memory_plan
        if len(failed) > 1 or len(failed[0].replies) > 2:
            # Only a budget below its replies splits a group whose prompt is over the budget.
            is_long = len(failed) == 1 and len(failed[0].prompt) > self.tokens_per_pack
            divisible = tokens - is_long * len(failed[0].prompt)
            plan = plan._replace(tokens_per_pack=min(divisible, self.tokens_per_pack) // 2 or 1)
        elif not plan.offload:
            plan = plan._replace(recompute=True, offload=plan.recompute)
        else:
            raise (UpdateRefused if self.retries else NeedsChange)(
                f"out of memory on row {failed[0].row} alone, which has {tokens} tokens."
                f" {memory_sizes()}. Lower data.max_length, or set model.lora"
            )
        if not self.retries:
            raise OutOfMemory(plan)
        gc.collect()
        torch.cuda.empty_cache()
        self.set_plan(plan)
