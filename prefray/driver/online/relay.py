"""Keep the generators' weights in step with the trainer's."""

import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from prefray.cluster.actor import Actor, Pending, gather
from prefray.cluster.rendezvous import Meeting, host_meeting
from prefray.cluster.routes import Carrier, routes
from prefray.cluster.team import Site, Team
from prefray.cluster.weights import Link, send
from prefray.driver.trainers import Trainers
from prefray.model.load import DTYPES, Precision
from prefray.model.lora import is_adapted
from prefray.online.engines.rounding import dithered
from prefray.roles.generator import Generator
from prefray.roles.trainer import Trainer

links: list[Link] = []
"""In an actor's process, its ends of the routes."""


class Relay:
    def __init__(
        self, trainers: Trainers, generators: Team[Generator], precision: Precision
    ) -> None:
        """The generators have just been started, so they hold the starting model."""
        self.trainers, self.generators, self.precision = trainers, generators, precision
        self.version: int | None = 0
        """The number of updates that the generators' weights have had, or None if they rest."""
        ranks = trainers.team
        trainers.wait([actor.run(drop_links) for actor in ranks.actors])
        gather([actor.run(drop_links) for actor in generators.actors])
        for route in routes(*(list(map(gpu_of, team.sites)) for team in (ranks, generators))):
            members: list[Actor[Any]] = [ranks.actors[route.rank]]
            members += [generators.actors[index] for index in route.generators]
            meeting = trainers.wait([members[0].run(host_meeting)])
            sender, *receivers = (
                actor.run(join, meeting, route.carrier, member, len(members))
                for member, actor in enumerate(members)
            )
            self.together([sender], receivers)

    def refresh(self, wait: Callable[[Callable[[], Any]], Any] = operator.call) -> float:
        """Send the trainer's weights, unless they are there. Returns the seconds that it took.

        It first has `wait` see the generators through their work, when losing one costs nothing.
        """
        if self.version == self.trainers.updates:
            return 0.0
        wait(partial(gather, self.generators.call(idle)))
        started = time.perf_counter()
        self.together(
            self.trainers.team.call(send_weights, self.precision),
            self.generators.call(receive_weights, self.trainers.updates),
        )
        self.version = self.trainers.updates
        return time.perf_counter() - started

    def rest(self) -> None:
        gather(self.generators.call(Generator.rest))
        self.version = None

    def together(self, sending: list[Pending[Any]], receiving: list[Pending[Any]]) -> None:
        try:
            gather(sending + receiving)
        except Exception:
            self.generators.release()  # That frees any rank that is waiting for them,
            self.trainers.wait(sending)  # and this finds out whether the trainer is still sound.
            raise


def gpu_of(site: Site) -> str | None:
    return f"{site.node} {site.gpus[0]}" if site.gpus else None


def drop_links() -> None:
    while links:
        links.pop().close()


def join(meeting: Meeting, carrier: Carrier, member: int, members: int) -> None:
    links.append(Link(meeting.store(), carrier, member, members))


def idle(_: Generator) -> None:
    """Answers once the calls before it are done."""


def send_weights(trainer: Trainer, precision: Precision) -> None:
    groups, dtype = trainer.named_weights(), DTYPES[precision]
    if is_adapted(trainer.model):
        groups = (dithered(group, dtype) for group in groups)
    send(links, groups, dtype)


def receive_weights(generator: Generator, version: int) -> None:
    generator.update(links[0].receive(), version)
