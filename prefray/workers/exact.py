"""Score in fp32 on the trainer's ranks, as the export does.

bf16 rounds away most of a short run's movement, which the master weights and the export keep.
"""

import gc
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist

from prefray.data.groups import Group, Scores, select
from prefray.errors import PrefrayError
from prefray.model.load import load_adapted, local_device, skeleton
from prefray.model.memory import USABLE, MemoryPlan, free_bytes
from prefray.model.probe import choose_scorer
from prefray.model.source import ModelSource
from prefray.workers.scoring import ScoringWorker
from prefray.workers.trainer import TrainerWorker

held: list[ScoringWorker] = []
"""In a rank's process, the model in fp32."""


def fits_in_fp32(source: ModelSource, devices: float = 1.0) -> bool:
    with torch.device("meta"):
        size = 4 * skeleton(source, "fp32").num_parameters()
    return size < USABLE * devices * free_bytes(local_device())


def hold(trainer: TrainerWorker, source: ModelSource, trained: bool) -> bool:
    """Load the source on each rank, with the master weights if `trained`. False if any cannot."""
    release(trainer)
    # There may be no room for it, or its files may have changed since the run began.
    with suppress(PrefrayError, OSError, torch.OutOfMemoryError):
        if fits_in_fp32(source, 1 / trainer.ranks if local_device().type == "cpu" else 1):
            held.append(loaded(trainer, source, trained))
    if summed(trainer, np.array([len(held)], np.float32)) < trainer.ranks:
        return False
    if trained:
        model = held[0].scorer.model
        for name, weight in trainer.model.named_parameters():
            if weight.requires_grad:
                model.get_parameter(name).data.copy_(trainer.backend.whole(name))
    return True


def loaded(trainer: TrainerWorker, source: ModelSource, trained: bool) -> ScoringWorker:
    with source.unchanged():
        model = load_adapted(source, "fp32", trainer.policy.lora if trained else None)
        model.requires_grad_(False).to(local_device())
    worker = ScoringWorker(*choose_scorer(model, trainer.policy.max_length))
    worker.set_plan(MemoryPlan(max(1, trainer.tokens_per_pack // 2), recompute=False))
    return worker


def score(trainer: TrainerWorker, groups: Sequence[Group]) -> Scores:
    """Each rank scores a share. One that runs out of memory gives NaN."""
    owners = np.repeat(np.arange(len(groups)), [len(group.replies) for group in groups])
    own = np.flatnonzero(owners % trainer.ranks == trainer.rank)
    scores = np.zeros(len(owners), np.float32)
    scores[own] = np.nan
    with suppress(PrefrayError):
        scores[own] = held[0].score(select(groups, own)) if len(own) else 0
    return summed(trainer, scores)


def release(_: TrainerWorker) -> None:
    held.clear()
    gc.collect()
    torch.cuda.empty_cache()


def summed(trainer: TrainerWorker, values: Scores) -> Scores:
    if trainer.ranks > 1:
        dist.all_reduce(torch.from_numpy(values))
    return values
