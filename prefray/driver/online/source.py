"""Batches that the policy writes."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from prefray.cluster.scatter import ScatteredCall
from prefray.config.online import OnlineConfig
from prefray.console import say
from prefray.data.groups import Batch, Indices, Scores, by_group
from prefray.data.pairs import batch_of
from prefray.data.prompts import Prompt, prompt_at
from prefray.driver.context import LoopContext
from prefray.driver.online.refresh import ReferenceRefresher
from prefray.driver.online.sampler import Sampler
from prefray.driver.reference_scores import ScoredBatch
from prefray.errors import PrefrayError
from prefray.errors.redact import redact
from prefray.noise.probe import Features
from prefray.rollout.batch import COUNTS, JudgedGroup, Rollout, as_group
from prefray.rollout.engines.base import Sample
from prefray.rollout.records import sample_record
from prefray.rollout.verdict import Case, Verdict
from prefray.workers.trainer import Update

BARREN_STEPS = 5
"""Batches in a row with no pair, after which the user is told."""


class ScoredRollout(NamedTuple):
    """A step's judged replies, its batch with any offline pairs, and each role's seconds."""

    rollout: Rollout
    batch: Batch
    reference: Scores
    features: Features | None
    busy: dict[str, float]


class JudgedRollout(NamedTuple):
    """A step's replies, as they wait for a reference that is the trainer."""

    prompts: list[Prompt]
    writing: ScatteredCall[list[Sample]]
    cases: list[Case]
    judging: ScatteredCall[Verdict]
    offline: Batch


class PendingRollout(NamedTuple):
    """A batch on its way to the trainer."""

    version: int
    """The number of updates behind the weights that write it."""
    transfer_seconds: float
    scored: Future[ScoredRollout | JudgedRollout]


class OnlineSource:
    """Gives batches that the policy writes, with `staleness` more of them in progress.

    A batch is launched when an earlier one has been trained on, with the weights of that moment.
    So which weights write which batch does not depend on who is fastest.
    """

    def __init__(self, context: LoopContext, config: OnlineConfig, sampler: Sampler) -> None:
        self.context, self.config, self.sampler, self.warned = context, config, sampler, False
        self.reference = context.actors.reference
        self.in_trainer = context.actors.reference_runs == "in the trainer"
        self.refresher = ReferenceRefresher(context, config.refresh_reference or 0)
        self.judges_first = config.judge.type == "classifier" and bool(
            self.reference and self.reference.workers.shares_device_with(sampler.roles["judge"])
        )
        """Two models on one device are faster one after the other."""
        self.staleness = 0 if sampler.shares_gpu else config.max_staleness
        if self.staleness < config.max_staleness:
            say("The generator and the trainer share a GPU and take turns, so no pair is stale")

    def batches(self) -> Iterator[ScoredBatch]:
        spec, done = self.context.spec, self.context.state.step
        share = spec.offline_share
        offline = share.after(done) if share else itertools.repeat(batch_of([]))
        upcoming = zip(itertools.count(done + 1), itertools.islice(spec.order, done, None), offline)
        in_progress: deque[PendingRollout] = deque()
        while True:
            ahead = 1 + self.staleness
            if every := self.config.refresh_reference:  # No batch is written across a refresh.
                self.refresher.refresh()
                ahead = min(ahead, every - self.context.state.step % every)
            for step in itertools.islice(upcoming, ahead - len(in_progress)):
                in_progress.append(self.launch(*step))
            self.pending = in_progress.popleft()
            ready = self.sampler.awaited(self.pending.scored)
            self.sampler.sleep()
            self.ready = ready if isinstance(ready, ScoredRollout) else self.scored(ready)
            rollout, batch, reference, features, _ = self.ready
            self.check_judge(rollout)
            self.handed_over = time.perf_counter()
            yield ScoredBatch(np.full(len(batch), -1), batch, reference, features=features)

    def launch(self, step: int, indices: Indices, offline: Batch) -> PendingRollout:
        prompts = [prompt_at(self.context.spec.train, index) for index in indices]
        seconds = self.sampler.refresh()
        writing = self.sampler.rollout_workers.write(prompts, self.config.samples, step)
        scored = self.sampler.scoring_thread.submit(self.complete, prompts, writing, offline)
        return PendingRollout(self.context.state.updates, seconds, scored)

    def complete(
        self, prompts: list[Prompt], writing: ScatteredCall[list[Sample]], offline: Batch
    ) -> ScoredRollout | JudgedRollout:
        """The reference scores every reply, so that it need not wait for the judge."""
        cases, judging = self.sampler.rollout_workers.judge(prompts, writing.result())
        judged = JudgedRollout(prompts, writing, cases, judging, offline)
        if self.judges_first or self.in_trainer:
            judging.result()
        return judged if self.in_trainer else self.scored(judged)

    def scored(self, judged: JudgedRollout) -> ScoredRollout:
        prompts, writing, cases, judging, offline = judged
        samples, busy = writing.result(), {"generator": writing.seconds}
        groups = [*map(as_group, prompts, samples), *offline.groups]
        scores: Sequence[Scores | None] = [None] * len(prompts)
        rows = np.zeros((sum(len(group.replies) for group in groups), 1), np.float32)
        if reference := self.context.actors.prefetcher.group:
            reading = reference.read(groups)
            rows, busy["reference"] = reading.by_reply(), reading.seconds
            scores = by_group(rows[:, 0], groups)
        rollout = Rollout(
            list(map(JudgedGroup, cases, samples, judging.result(), scores)), self.config
        )
        busy["judge"] = judging.seconds
        of_offline = sum(map(len, samples)) + offline.reply_numbers
        pairs = rows[np.concatenate([rollout.reply_numbers, of_offline])]
        features = pairs[:, 0, 1:] - pairs[:, 1, 1:] if reference else None
        batch = batch_of(rollout.pairs) + offline
        return ScoredRollout(rollout, batch, pairs[:, :, 0], features, busy)

    def evaluate(self) -> dict[str, Any]:
        return self.sampler.win_rate()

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

    def trained(self, update: Update | None) -> dict[str, Any]:
        state, pending = self.context.state, self.pending
        rollout, busy = self.ready.rollout, self.ready.busy
        busy |= {
            "trainer": time.perf_counter() - self.handed_over,
            "transfer": pending.transfer_seconds,
        }
        metrics = rollout.metrics(update.scores if update else None)
        metrics["staleness"] = state.updates - pending.version
        self.tally(rollout)
        first = rollout.groups[0]
        self.sampler.keep("train", state.step + 1, [sample_record(first.case, first.verdict)])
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
            "online": {
                "engine": self.sampler.rollout_workers.engine,
                "staleness": self.staleness,
                **totals,
            }
        }
