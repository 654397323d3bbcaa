"""Sample from the policy while it is being trained."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch

from prefray.cluster.actor import gather
from prefray.cluster.worker_group import WorkerGroup
from prefray.driver.context import LoopContext
from prefray.driver.online.rollout_workers import RolloutWorkers
from prefray.driver.online.weight_sync import WeightSync
from prefray.driver.online.win_rate import WinRateEvaluator
from prefray.model.memory import free_bytes
from prefray.workers.trainer import TrainerWorker


class Sampler:
    """Keeps the generators at the trainer's weights, for online batches and the win rate."""

    def __init__(self, context: LoopContext) -> None:
        self.context, self.roles = context, context.actors.roles
        self.shares_gpu = on_one_gpu(self.roles["generator"], self.roles["trainer"])
        self.waiting_thread = ThreadPoolExecutor(1, "waiting")
        self.scoring_thread = ThreadPoolExecutor(1, "scoring")
        """Takes replies on to the judge and the reference while the trainer is waited for."""

    def start(self) -> None:
        spec, state, trainers = self.context.spec, self.context.state, self.context.actors.trainers
        assert spec.generation and state.precision
        self.make_room()
        room = trainers.call(gpu_room) if self.shares_gpu else 1.0
        roles = self.roles["generator"], self.roles["judge"]
        lora = spec.config.model.lora if trainers.call(has_plain_adapter) else None
        self.rollout_workers = self.interruptibly(
            partial(
                RolloutWorkers,
                *roles,
                spec.generation,
                spec.models.policy,
                state.precision,
                room,
                lora,
            )
        )
        self.evaluator = self.interruptibly(
            partial(WinRateEvaluator, self.rollout_workers, spec.generation.held_out)
        )
        self.weight_sync = WeightSync(
            trainers, self.roles["generator"], state.precision, bool(lora)
        )
        self.sleep()

    def interruptibly[T](self, work: Callable[[], T]) -> T:
        """For long work that leaves the trainer idle, so that a signal can end it and save."""
        return self.awaited(self.waiting_thread.submit(work))

    def awaited[T](self, future: Future[T]) -> T:
        while not wait([future], timeout=0.2).done:
            self.context.signals.check()
        return future.result()

    def make_room(self) -> None:
        """torch keeps the memory that it has used, and a generator on that GPU needs it now."""
        if self.shares_gpu:
            gather([a.run(torch.cuda.empty_cache) for t in self.roles.values() for a in t.actors])

    def refresh(self) -> float:
        self.make_room()
        return self.weight_sync.refresh(self.interruptibly)

    def sleep(self) -> None:
        if self.shares_gpu:
            self.weight_sync.sleep()

    def win_rate(self) -> dict[str, Any]:
        if not self.evaluator.chunks:
            return {}
        self.refresh()
        metrics, samples = self.interruptibly(self.evaluator.evaluate)
        self.sleep()
        self.keep("eval", self.context.state.step, samples)
        return metrics

    def keep(self, kind: str, step: int, samples: list[dict[str, Any]]) -> None:
        lines = [{"step": step, "kind": kind, **sample} for sample in samples]
        self.context.output.append("samples.jsonl", lines)

    def close(self) -> None:
        """Its threads must end before Ray does, and do once there is nobody to wait for."""
        for role, workers in self.roles.items():
            if role != "trainer":
                workers.release()
        self.waiting_thread.shutdown()
        self.scoring_thread.shutdown(cancel_futures=True)


def on_one_gpu(generators: WorkerGroup[Any], trainers: WorkerGroup[Any]) -> bool:
    return bool(generators.request.gpus) and generators.shares_device_with(trainers)


def has_plain_adapter(trainer: TrainerWorker) -> bool:
    """Whether a new adapter of the linear layers is all that changes. Any engine serves one."""
    policy, model = trainer.policy, trainer.model
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    is_new = policy.lora and not (policy.source.adapter or policy.source.is_multimodal)
    is_plain = not any(hasattr(end, "lora_A") for end in ends) and not any(
        "experts" in n for n in names
    )
    return bool(is_new and is_plain)


def gpu_room(trainer: TrainerWorker) -> float:
    """The share of its GPU that is free between updates, once the optimizer has its state."""
    device = trainer.scorer.device
    if device.type != "cuda":
        return 1.0
    coming = 0 if trainer.updates else trainer.memory.state.coming
    return (free_bytes(device) - coming) / torch.cuda.get_device_properties(device).total_memory
