"""Batches that the policy writes."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefray.cluster.scatter import ScatteredCall
from prefray.console import say
from prefray.data.pairs import Logps, Pair
from prefray.data.pairset import Indices
from prefray.data.prompts import Prompt, prompt_at
from prefray.driver.context import LoopContext
from prefray.driver.online.cores import halve_cores
from prefray.driver.online.sampler import Sampler
from prefray.driver.reference_group import Batch
from prefray.errors import PrefrayError
from prefray.errors.redact import redact
from prefray.rollout.batch import COUNTS, JudgedGroup, Rollout, covering
from prefray.rollout.engines.base import Sample
from prefray.rollout.records import sample_record
from prefray.workers.reference import ReferenceWorker
from prefray.workers.trainer import Update

BARREN_STEPS = 5
"""Batches in a row with no pair, after which the user is told."""


@dataclass(frozen=True)
class PendingRollout:
    """A batch on its way to the trainer."""

    version: int
    offline: list[Pair]
    transfer_seconds: float
    located: Future[tuple[Rollout, Logps, dict[str, float]]]
    """The rollout, the reference's scores of the offline pairs, and each role's seconds."""


class OnlineSource(Sampler):
    """Keeps `staleness` batches in flight besides the one that is being trained on.

    A batch is launched when an earlier one has been trained on, with the weights of that moment.
    So which weights write which batch does not depend on who is fastest.
    """

    def __init__(self, context: LoopContext) -> None:
        config, roles = context.spec.config.online, context.actors.roles
        assert config
        self.config, self.warned = config, False
        if config.max_staleness:  # Before vLLM starts, which keeps the threads that it finds.
            halve_cores(roles)
        self.references = context.actors.references.workers
        self.judges_first = config.judge.type == "classifier" and bool(
            self.references and self.references.shares_device_with(roles["judge"])
        )
        """Two models on one device are faster one after the other."""
        super().__init__(context)
        self.staleness = 0 if self.shares_gpu else config.max_staleness
        if self.staleness < config.max_staleness:
            say("The generator and the trainer share a GPU and take turns, so no pair is stale")
        self.scoring_thread = ThreadPoolExecutor(1, "courier")
        """Takes replies on to the judge and the reference while the trainer is waited for."""

    def batches(self) -> Iterator[Batch]:
        spec, done = self.context.spec, self.context.state.step
        share = spec.generation and spec.generation.offline
        offline = share.after(done) if share else itertools.repeat([])
        upcoming = zip(itertools.count(done + 1), itertools.islice(spec.order, done, None), offline)
        in_progress: deque[PendingRollout] = deque()
        while True:
            for step in itertools.islice(upcoming, 1 + self.staleness - len(in_progress)):
                in_progress.append(self.launch(*step))
            self.pending = in_progress.popleft()
            rollout, scores, _ = self.awaited(self.pending.located)
            self.check_judge(rollout)
            self.sleep()
            pairs = rollout.pairs + self.pending.offline
            self.handed_over = time.perf_counter()
            yield Batch(np.full(len(pairs), -1), pairs, np.concatenate([rollout.reference, scores]))

    def launch(self, step: int, indices: Indices, offline: list[Pair]) -> PendingRollout:
        prompts = [prompt_at(self.context.spec.train, index) for index in indices]
        seconds = self.refresh()
        writing = self.rollout_workers.write(prompts, self.config.samples, step)
        located = self.scoring_thread.submit(self.complete, prompts, writing, offline)
        return PendingRollout(self.context.state.updates, offline, seconds, located)

    def complete(
        self, prompts: list[Prompt], writing: ScatteredCall[list[Sample]], offline: list[Pair]
    ) -> tuple[Rollout, Logps, dict[str, float]]:
        replies = writing.result()
        cases, judging = self.rollout_workers.judge(prompts, replies)
        if self.judges_first:
            judging.result()
        busy = {"generator": writing.seconds}
        scores: Sequence[Logps | None] = [None] * len(prompts)
        of_offline = np.zeros((len(offline), 2), np.float32)
        if self.references:
            lists = [*map(covering, prompts, replies), *([pair] for pair in offline)]
            scoring = ScatteredCall(self.references, score_each, lists)
            scores = scoring.result()
            of_offline = np.array(scores[len(prompts) :], np.float32).reshape(-1, 2)
            busy["reference"] = scoring.seconds
        groups = list(map(JudgedGroup, cases, replies, judging.result(), scores))
        return Rollout(groups, self.config), of_offline, busy | {"judge": judging.seconds}

    def check_judge(self, rollout: Rollout) -> None:
        spec, failures = self.context.spec, self.context.state.source.get("failures", 0) + 1
        if rollout.lost_to_failures and failures >= min(self.config.judge.max_failures, spec.steps):
            raise PrefrayError(
                f"the judge's failures have left no pair in {failures} batches in a row"
                f" (online.judge.max_failures): {rollout.error}"
            )
        if rollout.error and not self.warned:
            error = redact(rollout.error)  # Half of a secret would not be found.
            say(f"The judge failed on a reply; online/failed counts these: {error:.300}")
            self.warned = True

    def trained(self, batch: Batch, update: Update | None) -> dict[str, Any]:
        state, pending = self.context.state, self.pending
        rollout, _, busy = pending.located.result()
        busy |= {
            "trainer": time.perf_counter() - self.handed_over,
            "transfer": pending.transfer_seconds,
        }
        metrics = rollout.metrics(update.logps if update else None)
        metrics["staleness"] = state.updates - pending.version
        self.tally(rollout)
        first = rollout.groups[0]
        self.keep("train", state.step + 1, [sample_record(first.case, first.verdict)])
        if self.config.save_pairs:
            lines = [record | {"step": state.step + 1} for record in rollout.records()]
            self.context.output.append("pairs.jsonl", lines)
        return {f"online/{name}": value for name, value in metrics.items()} | {
            f"busy/{role}": seconds for role, seconds in busy.items()
        }

    def tally(self, rollout: Rollout) -> None:
        kept = self.context.state.source
        for name in (*COUNTS, "longer", "shorter"):
            kept[name] = kept.get(name, 0) + rollout.counts[name]
        kept["failures"] = kept.get("failures", 0) + 1 if rollout.lost_to_failures else 0
        kept["barren"] = 0 if rollout.choices else kept.get("barren", 0) + 1
        if kept["barren"] == min(BARREN_STEPS, self.context.spec.steps):
            counts = ", ".join(f"{name}: {rollout.counts[name]}" for name in COUNTS)
            say(f"{kept['barren']} batches in a row gave no pair to learn from ({counts})")

    def summary(self) -> dict[str, Any]:
        kept = self.context.state.source
        totals, unequal = {name: kept[name] for name in COUNTS}, kept["longer"] + kept["shorter"]
        totals["chosen_longer"] = kept["longer"] / unequal if unequal else None
        return {
            "online": {"engine": self.rollout_workers.engine, "staleness": self.staleness, **totals}
        }

    def close(self) -> None:
        super().close()
        self.scoring_thread.shutdown(cancel_futures=True)


def score_each(reference: ReferenceWorker, lists: list[list[Pair]]) -> list[Logps]:
    """For each list of pairs, the scores of their replies in order."""
    scores = reference.score(list(itertools.chain.from_iterable(lists))).ravel()
    return np.split(scores, 2 * np.cumsum([len(pairs) for pairs in lists[:-1]], dtype=int))
