"""Divide the CPU cores that overlapping roles have in common."""

from collections import Counter
from typing import Any

import torch

from prefray.cluster.team import Team


def halve_cores(teams: dict[str, Team[Any]]) -> None:
    """Half for the trainer, and half for the roles that pass a batch from one to the next.

    With a thread on every core each, both sides would mostly wait for their own threads.
    """
    trainer = teams["trainer"]
    crowd = [t for t in teams.values() if not t.request.gpus and t.shares_device_with(trainer)]
    if teams["generator"] not in crowd:
        return
    for team in (team for team in crowd if not team.request.want.settings.cpus):
        workers = Counter(site.node for site in team.sites)
        for actor, site in zip(team.actors, team.sites, strict=True):
            half = (site.cores + (team is trainer)) // 2
            actor.run(torch.set_num_threads, max(1, half // workers[site.node]))
