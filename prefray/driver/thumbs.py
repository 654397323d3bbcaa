"""Batches for KTO, each with its estimate of the KL between the policy and the reference."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from prefray.data.groups import Batch, Group, Indices, Reply
from prefray.driver.reference_group import PendingScores
from prefray.driver.reference_scores import ScoredBatch
from prefray.driver.source import OfflineSource
from prefray.model.objective import Guidance
from prefray.workers.trainer import Update


class PendingThumbs(NamedTuple):
    """A batch, its mismatched replies, and the reference's scores of both to come."""

    indices: Indices
    batch: Batch
    mismatched: list[Group]
    reference: PendingScores


class ThumbSource(OfflineSource):
    """Gives thumbs in their order, with the mean log-ratio of replies to other prompts.

    The reference scores a prompt's own reply and its mismatched one together, a batch ahead.
    """

    kl = 0.0

    def batches(self) -> Iterator[ScoredBatch]:
        spec, actors = self.context.spec, self.context.actors
        asked = map(self.ask, itertools.islice(spec.order, self.context.state.step, None))
        current = next(asked, None)
        while current:
            (indices, batch, mismatched, answer), current = current, next(asked, None)
            policy = actors.trainers.score(mismatched)
            reference = answer.by_reply().reshape(-1, 2)
            self.kl = max(0.0, float(np.mean(policy - reference[:, 1])))
            yield ScoredBatch(indices, batch, reference[:, :1], Guidance(baseline=self.kl))

    def ask(self, indices: Indices) -> PendingThumbs:
        spec, actors = self.context.spec, self.context.actors
        batch = spec.train.batch(indices)
        examples = [batch.replies[number] for number in batch.reply_numbers[:, 0]]
        mismatched, both = [], []
        for index, (group, reply) in enumerate(examples):
            other = cut(examples[index - 1][1], spec.models.max_length - len(group.prompt))
            mismatched.append(replace(group, replies=[other]))
            both.append(replace(group, replies=[reply, other]))
        assert actors.reference
        answer = actors.reference.score(both)
        if actors.prefetcher.take_turns:
            answer.result()
        return PendingThumbs(indices, batch, mismatched, answer)

    def trained(self, update: Update | None) -> dict[str, Any]:
        return {"kl": self.kl}


def cut(reply: Reply, room: int) -> Reply:
    scored = reply.scored[:room]
    return Reply(reply.ids[:room], scored if scored.any() else ~scored)
