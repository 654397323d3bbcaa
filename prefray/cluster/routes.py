"""Decide how the weights reach each generator."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

type Transport = Literal["gloo", "nccl", "ipc"]


class Route(NamedTuple):
    """One rank's way to some of the generators."""

    transport: Transport
    rank: int
    """The trainer's rank that sends."""
    generators: list[int]


def routes(ranks: Sequence[str | None], generators: Sequence[str | None]) -> list[Route]:
    """From the id of each process's GPU, or None where it has none.

    A rank hands the weights to generators on its own GPU, and the first rank broadcasts to the
    rest. NCCL takes only one process from a GPU, so gloo serves those that it cannot.
    """
    handed: list[Route] = []
    groups: dict[Transport, list[int]] = {}
    for index, gpu in enumerate(generators):
        if gpu and gpu in ranks:  # A route each, since a handle counts on one reader.
            handed.append(Route("ipc", ranks.index(gpu), [index]))
        else:
            suits_nccl = gpu and ranks[0] and gpu not in generators[:index]
            groups.setdefault("nccl" if suits_nccl else "gloo", []).append(index)
    return [Route(transport, 0, members) for transport, members in groups.items()] + handed
