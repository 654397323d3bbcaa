"""Decide how the weights reach each generator."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Carrier = Literal["gloo", "nccl", "ipc"]


class Route(NamedTuple):
    carrier: Carrier
    rank: int
    """The trainer's rank that sends."""
    generators: list[int]


def routes(ranks: Sequence[str | None], generators: Sequence[str | None]) -> list[Route]:
    """From the id of each process's GPU, or None where it has none.

    A rank hands the weights to generators on its own GPU, and the first rank broadcasts to the
    rest. NCCL takes only one process from a GPU, so gloo serves those that it cannot.
    """
    groups: dict[tuple[Carrier, int], list[int]] = {}
    for index, gpu in enumerate(generators):
        way: tuple[Carrier, int] = "gloo", 0
        if gpu and gpu in ranks:
            way = "ipc", ranks.index(gpu)
        elif gpu and ranks[0] and gpu not in generators[:index]:
            way = "nccl", 0
        groups.setdefault(way, []).append(index)
    return [Route(*way, members) for way, members in groups.items()]
