"""Keep the generators' weights in step with the trainer's."""

import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from prefray.cluster.actor import Actor, Pending, gather
from prefray.cluster.rendezvous import Rendezvous, host_rendezvous
from prefray.cluster.routes import Transport, routes
from prefray.cluster.weights import WeightLink, send
from prefray.cluster.worker_group import ActorLocation, WorkerGroup
from prefray.driver.trainer_group import TrainerGroup
from prefray.model.load import DTYPES, Precision
from prefray.model.lora import is_adapted
from prefray.rollout.engines.rounding import dithered
from prefray.workers.generator import GeneratorWorker
from prefray.workers.trainer import TrainerWorker

links: list[WeightLink] = []
"""In an actor's process, its ends of the routes."""


class WeightSync:
    """Sends the trainer's weights straight from its ranks to the generators."""

    def __init__(
        self,
        trainers: TrainerGroup,
        generators: WorkerGroup[GeneratorWorker],
        precision: Precision,
        adapter_alone: bool = False,
    ) -> None:
        """The generators have just been started, so they hold the starting model."""
        self.trainers, self.generators, self.precision = trainers, generators, precision
        self.adapter_alone = adapter_alone
        self.version: int | None = 0
        """The number of updates that the generators' weights have had, or None if they rest."""
        ranks = trainers.workers
        trainers.wait([actor.run(drop_links) for actor in ranks.actors])
        gather([actor.run(drop_links) for actor in generators.actors])
        for route in routes(
            *(list(map(gpu_of, workers.locations)) for workers in (ranks, generators))
        ):
            members: list[Actor[Any]] = [ranks.actors[route.rank]]
            members += [generators.actors[index] for index in route.generators]
            rendezvous = trainers.wait([members[0].run(host_rendezvous)])
            sender, *receivers = (
                actor.run(join, rendezvous, route.transport, member, len(members))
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
            self.trainers.workers.call(send_weights, self.precision, self.adapter_alone),
            self.generators.call(receive_weights, self.trainers.updates),
        )
        self.version = self.trainers.updates
        return time.perf_counter() - started

    def sleep(self) -> None:
        gather(self.generators.call(GeneratorWorker.sleep))
        self.version = None

    def together(self, sending: list[Pending[Any]], receiving: list[Pending[Any]]) -> None:
        try:
            gather(sending + receiving)
        except Exception:
            self.generators.release()  # That frees any rank that is waiting for them,
            self.trainers.wait(sending)  # and this finds out whether the trainer is still sound.
            raise


def gpu_of(location: ActorLocation) -> str | None:
    return f"{location.node} {location.gpus[0]}" if location.gpus else None


def drop_links() -> None:
    while links:
        links.pop().close()


def join(rendezvous: Rendezvous, transport: Transport, member: int, members: int) -> None:
    links.append(WeightLink(rendezvous.store(), transport, member, members))


def idle(_: GeneratorWorker) -> None:
    """Answers once the calls before it are done."""


def send_weights(trainer: TrainerWorker, precision: Precision, adapter_alone: bool) -> None:
    if adapter_alone:
        return send(links, [trainer.adapter()], DTYPES[precision])
    groups, dtype = trainer.named_weights(), DTYPES[precision]
    if is_adapted(trainer.model):
        groups = (dithered(group, dtype) for group in groups)
    send(links, groups, dtype)


def receive_weights(generator: GeneratorWorker, version: int) -> None:
    generator.update(links[0].receive(), version)
