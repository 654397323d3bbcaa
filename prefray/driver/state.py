"""All that the driver knows of a run in progress. With the trainer's shards, it is a checkpoint."""

from typing import Any

import numpy as np

from prefray.config import TrainerConfig
from prefray.driver.reference_scores import ReferenceScores
from prefray.model.load import Precision
from prefray.model.memory import MemoryPlan
from prefray.noise.model import NoiseModel
from prefray.spec.run import RunSpec

PLAIN = (
    *("step", "updates", "pairs", "seconds", "precision", "trainer"),
    *("line", "evaluation", "margins", "stopped", "source"),
)


class State:
    """The driver's part of a checkpoint."""

    def __init__(self, spec: RunSpec) -> None:
        self.step = 0
        """Batches used, which is also the position in the data and in the schedule."""
        self.updates = 0
        """Fewer than `step` if an online batch had no pairs."""
        self.pairs = 0
        self.seconds = 0.0
        self.precision: Precision | None = None
        self.plan: MemoryPlan | None = None
        self.trainer = spec.config.trainer.model_dump()
        """The settings of the trainer that made the plan, and that holds the weights."""
        self.line: dict[str, Any] | None = None
        """The last update's metrics, until they are logged."""
        self.evaluation: dict[str, Any] | None = None
        """Of the present weights, if they have had one."""
        self.margins = np.zeros(0, np.float32)
        """Of the held-out pairs, at the last evaluation."""
        self.stopped = False
        """By a callback."""
        self.source: dict[str, Any] = {}
        """The batch source's own: JSON values and arrays, in nested dicts."""
        config, pairs = spec.config, None if spec.config.online else spec.train
        size = config.train.batch_size if config.online else spec.order.pairs_per_batch
        self.noise: NoiseModel | None = None
        """Only pairs have one."""
        if config.loss.unit == "pairs":
            self.noise = NoiseModel(config.loss, config.noise, size, pairs, config.train.max_steps)
        self.train_reference = ReferenceScores(spec.train, bool(spec.models.reference))
        self.eval_reference = (
            ReferenceScores(spec.eval, bool(spec.models.reference)) if spec.eval else None
        )

    @property
    def missing(self) -> int:
        """Pairs that the run needs, and that have no reference score yet."""
        return sum(
            scored.missing for scored in (self.train_reference, self.eval_reference) if scored
        )

    @property
    def has_all_scores(self) -> bool:
        return all(s.is_complete for s in (self.train_reference, self.eval_reference) if s)

    def parts(self) -> dict[str, NoiseModel | ReferenceScores]:
        parts = {"noise": self.noise, "train": self.train_reference, "eval": self.eval_reference}
        return {name: part for name, part in parts.items() if part}

    def state_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in (*PLAIN, "plan")}
        return plain | {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in PLAIN:
            setattr(self, name, saved[name])
        self.trainer = TrainerConfig(**self.trainer).model_dump()  # With any newer settings.
        self.plan = MemoryPlan(*saved["plan"])
        for name, part in self.parts().items():
            part.load_state_dict(saved[name])
