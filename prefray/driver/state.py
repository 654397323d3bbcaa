"""All that the driver knows of a run in progress. With the trainer's shards, it is a checkpoint."""

from typing import Any

from prefray.config import TrainerConfig
from prefray.driver.reference_scores import ReferenceScores
from prefray.driver.thumbs import MismatchedThumbs
from prefray.model.load import Precision
from prefray.model.memory import MemoryPlan
from prefray.noise.model import NoiseModel
from prefray.noise.opinion import Opinion
from prefray.spec.run import RunSpec

PLAIN = (
    *("step", "updates", "pairs", "seconds", "precision", "trainer"),
    *("line", "evaluation", "stopped", "source"),
)
OPTIONAL = ("best", "held_out", "start")
"""Format 1 lacks these."""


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
        self.held_out: dict[str, Any] = {}
        """The `results` and `weights` of the held-out examples at the last evaluation."""
        self.best: dict[str, Any] = {}
        """The `step` of the best evaluation, and its `merit`."""
        self.start: dict[str, Any] = {}
        """Of the model before training: its `replies`, and its held-out `results`."""
        self.stopped = False
        """By a callback."""
        self.source: dict[str, Any] = {}
        """The batch source's own: JSON values and arrays, in nested dicts."""
        config, pairs = spec.config, None if spec.config.online else spec.train
        size = config.train.batch_size if config.online else spec.order.pairs_per_batch
        self.noise: NoiseModel | None = None
        """Only pairs have one."""
        if config.loss.unit == "pairs":
            self.noise = NoiseModel(config.loss, config.noise, size, pairs)
        scored, batches = bool(spec.models.reference), [] if config.online else list(spec.order)
        self.train_reference = ReferenceScores(spec.train, batches, scored, bool(self.opinion))
        if config.loss.unit == "thumbs":
            thumbs = MismatchedThumbs(spec)
            self.train_reference = ReferenceScores(thumbs, thumbs.order)
        self.eval_reference = (
            ReferenceScores(spec.eval, spec.scoring_order(spec.eval), scored) if spec.eval else None
        )

    @property
    def opinion(self) -> Opinion | None:
        """That of an offline run on pairs."""
        opinion = self.noise and self.noise.opinion
        return opinion if isinstance(opinion, Opinion) else None

    @property
    def best_step(self) -> int | None:
        return self.best.get("step")

    @property
    def sets(self) -> list[ReferenceScores]:
        return list(filter(None, [self.train_reference, self.eval_reference]))

    def keep_scores_of(self, other: "State") -> None:
        """When a run goes back to its start, what the reference has done still holds."""
        if not self.step:
            self.train_reference, self.eval_reference = other.train_reference, other.eval_reference
            if self.opinion and other.opinion:
                self.opinion.load_state_dict(other.opinion.state_dict())

    @property
    def missing(self) -> int:
        """Pairs that the run needs, and that have no reference score yet."""
        return sum(scores.missing for scores in self.sets if scores.has_reference)

    def parts(self) -> dict[str, NoiseModel | ReferenceScores]:
        parts = {"noise": self.noise, "train": self.train_reference, "eval": self.eval_reference}
        return {name: part for name, part in parts.items() if part}

    def state_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in (*PLAIN, *OPTIONAL, "plan")}
        return plain | {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in PLAIN:
            setattr(self, name, saved[name])
        self.trainer = TrainerConfig(**self.trainer).model_dump()  # With any newer settings.
        self.plan = MemoryPlan(*saved["plan"])
        for name, part in self.parts().items():
            part.load_state_dict(saved[name])
        vars(self).update({name: saved.get(name, {}) for name in OPTIONAL})
        if self.opinion and (self.opinion.is_formed or "opinion" not in saved["noise"]):
            self.train_reference.states = None
            self.train_reference.known |= not self.train_reference.has_reference
