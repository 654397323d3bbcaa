"""The policy, and the updates to it."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from prefray.backends.base import Backend, OptimizerStep, PolicySpec
from prefray.backends.memory import TrainerMemory
from prefray.backends.native import Fsdp, SingleProcess
from prefray.backends.zero import Zero
from prefray.data.groups import Batch, Group, Ids, Scores, select
from prefray.errors import UpdateRefused, explained, name_rows
from prefray.model import lora
from prefray.model.export import Weights
from prefray.model.exporter import Exporter
from prefray.model.greedy import greedy_replies
from prefray.model.memory import MemoryPlan, free_bytes
from prefray.model.objective import UNGUIDED, Guidance, Objective, Targets
from prefray.model.pack import send
from prefray.model.weights import plain_weights
from prefray.storage import Folder
from prefray.workers.scoring import Packs, ScoringWorker

REPLY_SECONDS = 12


@dataclass(frozen=True)
class Update:
    """What the trainer reports of one optimizer step."""

    metrics: dict[str, float | None]
    scores: Scores
    """A row for each example, from before the update."""
    plan: MemoryPlan
    """Differs from the first plan once memory has run out."""


class TrainerWorker(ScoringWorker):
    """One rank of the policy. All ranks get the same calls, and give the same results."""

    def __init__(self, policy: PolicySpec, objective: Objective) -> None:
        self.policy, self.objective, self.updates = policy, objective, 0
        model, precision = policy.source, policy.precision
        self.backend: Backend
        with model.unchanged():
            if policy.trainer.is_distributed:
                self.rank, self.ranks, self.retries = dist.get_rank(), dist.get_world_size(), False
                sharded = Zero if policy.trainer.backend == "deepspeed" else Fsdp
                self.backend = sharded(policy)
            else:
                self.backend = SingleProcess(policy)
            self.model = self.backend.model
            self.as_adapter = lora.is_adapted(self.model) and not policy.merges
            if self.rank == 0:
                self.exporter = Exporter(self.model, model, precision, self.as_adapter)
        super().__init__(self.backend.scorer, self.backend.why_plain)
        self.forward = self.backend.forward

    @cached_property
    def memory(self) -> TrainerMemory:
        return TrainerMemory.of(self.policy)

    def plan(self, longest_pair: int, sharers: int = 1, reserved: float = 0) -> MemoryPlan:
        """Fit the packs to the memory that is free now, which `sharers` ranks draw on.

        `reserved` bytes of it are for roles that have yet to load.
        """
        device = self.scorer.device
        spare = free_bytes(device) / sharers - reserved - self.memory.state.coming
        return self.memory.checked_plan(spare, longest_pair, device.type)

    def lora_settings(self) -> dict[str, Any] | None:
        return lora.resolved(self.model)

    def read_base(self, groups: Sequence[Group]) -> Scores:
        """What `read` gives with the adapter off."""
        with lora.adapter_off(self.model):
            return self.read(groups)

    @torch.no_grad()
    def reply(self, prompts: Sequence[Ids], tokens: int, stops: Sequence[int]) -> list[Ids]:
        """The likeliest token at each step. A model that cannot generate gives no replies."""
        seconds = REPLY_SECONDS if self.retries else None  # Ranks must stop together.
        try:
            return self.backend.within(
                partial(greedy_replies, self.model, prompts, tokens, stops, seconds)
            )
        except Exception as error:
            if isinstance(error, RuntimeError) and not self.retries:
                raise  # It may be this rank's alone, or a broken link.
            return []

    def step(
        self, batch: Batch, reference: Scores, learning_rate: float, guidance: Guidance = UNGUIDED
    ) -> Update:
        """Make one update. `reference` has the shape of `batch.reply_numbers`."""
        targets = Targets.of(batch, reference, guidance)
        # Only a user's loss could draw random numbers. This way they need no saving.
        torch.manual_seed(hash((self.policy.seed, self.updates, self.rank)))

        scores = self.within_memory(lambda: self.accumulate(batch, targets))
        terms = self.objective.terms(scores, targets)
        loss, divisor = self.objective.reduce(terms, targets)
        if not math.isfinite(loss):
            divisor = math.nan  # The back end then drops the gradient.
        step = OptimizerStep(learning_rate, divisor, self.policy.train.max_grad_norm)
        if not math.isfinite(norm := self.backend.step(step)):
            raise UpdateRefused(
                f"{self.explain_non_finite(batch, targets, terms)}. Look at that data, lower"
                " train.learning_rate, or check any loss of your own"
            )
        self.updates += 1
        return Update(
            {"loss": loss, "grad_norm": norm, "learning_rate": learning_rate}
            | self.objective.metrics(scores, targets),
            scores.numpy(),
            self.memory_plan,
        )

    def accumulate(self, batch: Batch, targets: Targets) -> Tensor:
        """Compute the gradient, and return each example's scores.

        A pack's backward pass covers every example that has a reply in it, and takes the scores
        of replies in other packs as constants. The sum over packs is the exact gradient.
        """
        self.forget_gradient()  # An update that failed half way leaves one.
        packs, device = self.packs(batch.groups), self.scorer.device
        known = self.scores_across_packs(batch, packs).to(device, non_blocking=True)

        def backward(own: Tensor, numbers: list[int]) -> None:
            if not numbers:
                return self.backend.backward(0 * own.sum())
            examples = np.flatnonzero(np.isin(batch.reply_numbers, numbers).any(1)).tolist()
            scores = known.index_put((send([np.array(numbers)], device),), own)
            places = send([batch.reply_numbers[examples]], device)
            terms = self.objective.terms(scores[places], targets.take(examples, device))
            self.backend.backward(terms.sum())

        return self.run(batch.groups, packs, backward)[torch.tensor(batch.reply_numbers)]

    @torch.no_grad()
    def scores_across_packs(self, batch: Batch, packs: Packs) -> Tensor:
        """A first pass over the replies of examples that span packs. Other replies get 0."""
        pack_of = np.empty(len(batch.replies), int)
        for index, numbers in enumerate(packs):
            pack_of[numbers] = index
        present, homes = batch.reply_numbers >= 0, pack_of[batch.reply_numbers]
        spanning = ((homes != homes[:, :1]) & present).any(1)
        needed = np.unique(batch.reply_numbers[spanning[:, None] & present]).tolist()
        scores = torch.zeros(len(batch.replies))
        if groups := select(batch.groups, needed):
            scores[needed] = self.run(groups, self.packs(groups))
        return scores

    def explain_non_finite(self, batch: Batch, targets: Targets, terms: Tensor) -> str:
        """Name the rows that are not finite by themselves: in a pack, a NaN spreads to others."""
        suspects = (~terms.isfinite()).nonzero()[:, 0].tolist()
        culprits, rows = set(), batch.rows
        for index in suspects or range(len(batch)):
            own = targets.take([index], terms.device)
            scores = self.within_memory(partial(self.accumulate, batch.take([index]), own))
            term = self.objective.terms(scores, own)
            norm = self.backend.step(OptimizerStep(0.0, 1.0, None, applies=False))
            if not math.isfinite(term.item() if suspects else norm):
                culprits.add(rows[index])
        fault = f"the {'loss' if suspects else 'gradient'} is not finite"
        if culprits:
            return f"{fault} on {name_rows(list(culprits))}"
        return f"{fault} on {name_rows(list(set(rows)))} together, but on none alone"

    def use_less_memory(self, failed: Sequence[Group]) -> None:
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
                weights = {name: weight.cpu() for name, weight in self.adapter().items()}
                if self.rank == 0:
                    self.exporter.write_adapter(weights, folder)
            elif self.rank == 0:
                self.exporter.write_model(self.backend.whole, folder, self.ranks)
            else:
                deque(self.named_weights(), maxlen=0)

    def adapter(self) -> Weights:
        """The trained weights, whole, by their names in the model. All ranks must call."""
        names = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        return {name: self.backend.whole(name) for name in names}

    def begin_save(self, folder: Folder, neighbours: int = 1) -> Callable[[], None]:
        """Returns the writing, which may go on beside training.

        Where the host has no room for a copy from each of its `neighbours`, it is done at once.
        """
        size = 12 * self.memory.trained / self.ranks
        copies = 2 * size * neighbours < free_bytes(torch.device("cpu"))
        explaining = partial(explained, f"cannot write the checkpoint {folder}", Exception)
        with explaining():
            write = explaining()(self.backend.save(folder, copies))
        if copies:
            return write
        write()
        return lambda: None

    def save(self, folder: Folder) -> None:
        self.begin_save(folder)()

    def load(self, folder: Folder, updates: int, ranks: int) -> None:
        with explained(f"cannot read the checkpoint {folder}", Exception):
            self.backend.load(folder, ranks)
        self.updates = updates
