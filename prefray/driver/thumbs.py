"""The examples of a KTO run, each with a reply to another prompt, for its estimate of the KL."""

from dataclasses import replace

import numpy as np

from prefray.data.groups import Batch, Indices, Reply
from prefray.spec.run import RunSpec


class MismatchedThumbs:
    """For each place in the run's order: a prompt, its own reply, and that of the place before."""

    replies = 2

    def __init__(self, spec: RunSpec) -> None:
        self.thumbs, self.max_length = spec.train, spec.models.max_length
        batches = list(spec.order)
        self.indices = np.concatenate(batches)
        places = np.arange(len(self.indices))
        self.order = np.split(places, np.cumsum(list(map(len, batches)))[:-1])
        self.parts = np.stack([places, 2 * places, 2 * places + 1], axis=1)

    def batch(self, indices: Indices) -> Batch:
        """For the places of one update."""
        batch = self.thumbs.batch(self.indices[indices])
        examples = [batch.replies[number] for number in batch.reply_numbers[:, 0]]
        groups = [
            replace(
                group, replies=[own, cut(examples[n - 1][1], self.max_length - len(group.prompt))]
            )
            for n, (group, own) in enumerate(examples)
        ]
        return replace(
            batch, groups=groups, reply_numbers=np.arange(2 * len(groups)).reshape(-1, 2)
        )


def cut(reply: Reply, room: int) -> Reply:
    scored = reply.scored[:room]
    return Reply(reply.ids[:room], scored if scored.any() else ~scored)
