"""The policy, and the updates to it."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from prefray.backends.base import Backend, OptimizerStep, PolicySpec
from prefray.backends.native import Fsdp, SingleProcess
from prefray.backends.zero import Zero
from prefray.config import Config
from prefray.data.pairs import Logps, Pair
from prefray.errors import PrefrayError, UpdateRefused, explained, name_rows
from prefray.losses import LossFunction
from prefray.model import lora
from prefray.model.export import Weights
from prefray.model.exporter import Exporter
from prefray.model.load import Precision
from prefray.model.memory import MemoryPlan, choose_plan, free_bytes
from prefray.model.objective import UNGUIDED, Guidance, Objective, Targets
from prefray.model.source import ModelSource
from prefray.model.weights import plain_weights
from prefray.storage import Folder
from prefray.workers.scoring import ScoringWorker


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float | None]
    logps: Logps
    margins: NDArray[np.float32]
    """Each pair's margin. Like `logps`, it is from before the update."""
    plan: MemoryPlan
    """Differs from the first plan once memory has run out."""


class TrainerWorker(ScoringWorker):
    """One rank. All ranks get the same calls with the same arguments, and give the same results."""

    def __init__(
        self,
        model: ModelSource,
        precision: Precision,
        max_length: int,
        config: Config,
        loss: LossFunction | None = None,
    ) -> None:
        self.config, self.objective, self.updates = config, Objective(config.loss, loss), 0
        self.policy = policy = PolicySpec(model, precision, max_length, config)
        self.backend: Backend
        with model.unchanged():
            if config.trainer.is_distributed:
                self.rank, self.ranks, self.retries = dist.get_rank(), dist.get_world_size(), False
                sharded = Zero if config.trainer.backend == "deepspeed" else Fsdp
                self.backend = sharded(policy)
            else:
                self.backend = SingleProcess(policy)
            self.model = self.backend.model
            self.as_adapter = lora.is_adapted(self.model) and not policy.merges
            if self.rank == 0:
                self.exporter = Exporter(self.model, model, precision, self.as_adapter)
        super().__init__(self.backend.scorer, self.backend.why_plain)
        self.forward = self.backend.forward

    def plan(self, longest_pair: int, sharers: int = 1) -> MemoryPlan:
        """Fit the packs to the memory that is free now, which `sharers` ranks draw on."""
        needs, device = self.backend.token_bytes(), self.scorer.device
        free, state = free_bytes(device) / sharers, self.backend.coming_bytes
        if state >= free and device.type == "cuda":  # A CPU may have swap to fall back on.
            raise PrefrayError(
                f"the model is too large for this GPU: its gradient and optimizer state need"
                f" {state / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free."
                " Raise trainer.workers, or set model.lora"
            )
        asked = self.config.trainer
        return choose_plan(
            free - state, needs, longest_pair, device.type, asked.tokens_per_pack, asked.recompute
        )

    def step(
        self,
        pairs: Sequence[Pair],
        reference: Logps,
        learning_rate: float,
        guidance: Guidance = UNGUIDED,
    ) -> Update:
        targets = Targets.of(pairs, reference, guidance)
        # Only a user's loss could draw random numbers. This way they need no saving.
        torch.manual_seed(hash((self.config.seed, self.updates, self.rank)))

        logps = self.accumulate(pairs, targets)
        terms = self.objective.terms(logps, targets)
        loss, divisor = self.objective.reduce(terms, targets)
        if not math.isfinite(loss):
            divisor = math.nan  # The back end then drops the gradient.
        with explained("the optimizer's state does not fit", torch.OutOfMemoryError):
            norm = self.backend.step(
                OptimizerStep(learning_rate, divisor, self.config.train.max_grad_norm)
            )
        if not math.isfinite(norm):
            raise UpdateRefused(self.explain_non_finite(pairs, targets, terms))
        self.updates += 1
        return Update(
            {"loss": loss, "grad_norm": norm, "learning_rate": learning_rate}
            | self.objective.metrics(logps, targets),
            logps.numpy(),
            self.objective.compare(logps, targets).margin.numpy(),
            MemoryPlan(self.tokens_per_pack, self.scorer.recomputes),
        )

    def accumulate(self, pairs: Sequence[Pair], targets: Targets) -> Tensor:
        """Compute the gradient, and return the pairs' scores."""
        self.forget_gradient()  # An update that failed half way leaves one.

        def work(members: list[int], counts: bool) -> Tensor:
            logps = self.forward([pairs[index] for index in members])
            terms = self.objective.terms(logps, targets.take(members, logps.device))
            self.backend.backward(terms.sum() * counts)
            return logps.detach()

        return self.by_pack(pairs, work)

    def explain_non_finite(self, pairs: Sequence[Pair], targets: Targets, terms: Tensor) -> str:
        """Name the rows that are not finite by themselves: in a pack, a NaN spreads to others."""
        suspects = (~terms.isfinite()).nonzero()[:, 0].tolist()
        culprits = set()
        for index in suspects or range(len(pairs)):
            own = targets.take([index], terms.device)
            term = self.objective.terms(self.accumulate([pairs[index]], own), own)
            norm = self.backend.step(OptimizerStep(0.0, 1.0, None, applies=False))
            if not math.isfinite(term.item() if suspects else norm):
                culprits.add(pairs[index].row)
        fault = f"the {'loss' if suspects else 'gradient'} is not finite"
        if culprits:
            return f"{fault} on {name_rows(list(culprits))}"
        rows = name_rows(list({pair.row for pair in pairs}))
        return f"{fault} on {rows} together, but on none alone"

    def use_less_memory(self, failed: Sequence[Pair]) -> None:
        self.forget_gradient()
        super().use_less_memory(failed)

    def forget_gradient(self) -> None:
        """Sharded ranks are started again instead."""
        if isinstance(self.backend, SingleProcess):
            self.backend.zero_grad()

    def named_weights(self) -> Iterator[Weights]:
        """The whole policy, a layer at a time, with any adapter merged. All ranks must iterate.

        Names are those of the model in memory, and a tied weight comes once.
        """
        return plain_weights(self.model, self.backend.whole)

    def export(self, folder: Folder) -> None:
        """Save the master weights: bf16 would round away most of a short run's movement."""
        with explained(f"cannot write the model to {folder}", Exception):
            if self.as_adapter:
                names = [name for name, w in self.model.named_parameters() if w.requires_grad]
                weights = {name: self.backend.whole(name).cpu() for name in names}
                if self.rank == 0:
                    self.exporter.write_adapter(weights, folder)
            elif self.rank == 0:
                self.exporter.write_model(self.backend.whole, folder, self.ranks)
            else:
                deque(self.named_weights(), maxlen=0)

    def save(self, folder: Folder) -> None:
        with explained(f"cannot write the checkpoint {folder}", Exception):
            self.backend.save(folder)

    def load(self, folder: Folder, updates: int, ranks: int) -> None:
        with explained(f"cannot read the checkpoint {folder}", Exception):
            self.backend.load(folder, ranks)
        self.updates = updates
