"""A source with generators and a judge, which adds the win rate to each evaluation."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch

from prefray.cluster.actor import gather
from prefray.cluster.team import Team
from prefray.driver.online.contest import Contest
from prefray.driver.online.panel import Panel
from prefray.driver.online.relay import Relay
from prefray.driver.session import Session
from prefray.driver.source import Source
from prefray.model.memory import free_bytes
from prefray.roles.trainer import Trainer


class Contested(Source):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.teams = session.crew.teams
        self.shares_gpu = on_one_gpu(self.teams["generator"], self.teams["trainer"])
        self.waiter = ThreadPoolExecutor(1, "waiter")

    def start(self) -> None:
        job, state, trainers = self.session.job, self.session.state, self.session.crew.trainers
        assert job.generation and state.precision
        self.make_room()
        room = trainers.call(gpu_room) if self.shares_gpu else 1.0
        teams = self.teams["generator"], self.teams["judge"]
        self.panel = self.patiently(
            partial(Panel, *teams, job.generation, job.policy, state.precision, room)
        )
        self.contest = self.patiently(partial(Contest, self.panel, job.generation.held_out))
        self.relay = Relay(trainers, self.teams["generator"], state.precision)
        self.give_way()

    def patiently[T](self, work: Callable[[], T]) -> T:
        """For long work that leaves the trainer idle, so that a signal can end it and save."""
        return self.awaited(self.waiter.submit(work))

    def awaited[T](self, future: Future[T]) -> T:
        while not wait([future], timeout=0.2).done:
            self.session.signals.check()
        return future.result()

    def make_room(self) -> None:
        """torch keeps the memory that it has used, and a generator on that GPU needs it now."""
        if self.shares_gpu:
            gather([a.run(torch.cuda.empty_cache) for t in self.teams.values() for a in t.actors])

    def refresh(self) -> float:
        self.make_room()
        return self.relay.refresh(self.patiently)

    def give_way(self) -> None:
        if self.shares_gpu:
            self.relay.rest()

    def evaluate(self) -> dict[str, Any]:
        if not self.contest.chunks:
            return {}
        self.refresh()
        metrics, samples = self.patiently(self.contest.hold)
        self.give_way()
        self.keep("eval", self.session.state.step, samples)
        return metrics

    def keep(self, kind: str, step: int, samples: list[dict[str, Any]]) -> None:
        lines = [{"step": step, "kind": kind, **sample} for sample in samples]
        self.session.output.append("samples.jsonl", lines)

    def close(self) -> None:
        """Its threads must end before Ray does, and do once there is nobody to wait for."""
        for role, team in self.teams.items():
            if role != "trainer":
                team.release()
        self.waiter.shutdown()


def on_one_gpu(generators: Team[Any], trainers: Team[Any]) -> bool:
    return bool(generators.request.gpus) and generators.shares_device_with(trainers)


def gpu_room(trainer: Trainer) -> float:
    """The share of its GPU that is free between updates, once the optimizer has its state."""
    device = trainer.scorer.device
    if device.type != "cuda":
        return 1.0
    coming = 0 if trainer.updates else trainer.backend.coming_bytes
    return (free_bytes(device) - coming) / torch.cuda.get_device_properties(device).total_memory
