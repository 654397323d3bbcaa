"""What the trainer and the reference share: a model that scores pairs within a token budget."""

import gc
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from prefray.data.pairs import Logps, Pair, families
from prefray.errors import NeedsChange, UpdateRefused
from prefray.model.memory import LARGEST_PACK, MemoryPlan, OutOfMemory
from prefray.model.oom import is_out_of_memory
from prefray.model.score import PackedScorer, Scorer, ScoringPath

type Work = Callable[[list[int], bool], Tensor]
"""Scores the pairs with these indices. The flag is false for filler, which must weigh nothing."""


class ScoringWorker:
    rank, ranks = 0, 1
    retries = True
    """Whether it can go on by itself when memory runs out."""

    def __init__(self, scorer: Scorer, why_plain: str | None) -> None:
        self.scorer, self.why_plain = scorer, why_plain
        self.forward: Callable[[Sequence[Pair]], Tensor] = scorer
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
        if plan.recompute:
            self.scorer.recompute_activations()

    @torch.no_grad()
    def score(self, pairs: Sequence[Pair]) -> Logps:
        """Each pair's summed log-probabilities: the chosen reply's, then the rejected one's."""

        def work(members: list[int], _: bool) -> Tensor:
            return self.forward([pairs[index] for index in members])

        return self.by_pack(pairs, work).numpy()

    def by_pack(self, pairs: Sequence[Pair], work: Work) -> Tensor:
        """Do this rank's packs, and return every pair's scores on the CPU.

        Nothing waits for the device until the last pack has been queued. If memory runs out, it
        starts again with less in memory at once.
        """
        while True:
            packs = self.scorer.packs(pairs, self.tokens_per_pack, self.ranks)
            done, parts = [], []
            try:
                for members in packs[self.rank :: self.ranks]:
                    # Ranks exchange weights in step, so one without a pack still has to work.
                    scores = work(members or [cheapest(self.scorer, pairs)], bool(members))
                    done += members
                    parts.append(scores[: len(members)])
                logps = torch.zeros(len(pairs), 2)
                logps[done] = torch.cat(parts).cpu()
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Only out here has the traceback let go of the failed attempt's tensors.
            self.use_less_memory([pairs[index] for index in members] or pairs)
        if self.ranks > 1:
            dist.all_reduce(logps)
        return logps

    def use_less_memory(self, failed: Sequence[Pair]) -> None:
        tokens = sum(map(self.scorer.cost, families(failed)))
        if len(failed) > 1:
            plan = MemoryPlan(min(tokens, self.tokens_per_pack) // 2 or 1, self.scorer.recomputes)
        elif not self.scorer.recomputes:
            plan = MemoryPlan(self.tokens_per_pack, recompute=True)
        else:
            raise (UpdateRefused if self.retries else NeedsChange)(
                f"out of memory on row {failed[0].row} alone, which has {tokens} tokens."
                " Lower data.max_length, or use a smaller model"
            )
        if not self.retries:
            raise OutOfMemory(plan)
        gc.collect()
        torch.cuda.empty_cache()
        self.set_plan(plan)


def cheapest(scorer: Scorer, pairs: Sequence[Pair]) -> int:
    return min(range(len(pairs)), key=lambda index: scorer.cost(pairs[index]))
