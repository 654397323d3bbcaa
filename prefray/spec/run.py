"""Everything that can be read and checked before Ray starts or any weights load."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from prefray.config import Config, load_config
from prefray.config.stages import refuse_stages
from prefray.data.groups import Indices
from prefray.data.order import Mixture, Order, by_rows, row_edges
from prefray.data.pairset import PairSet
from prefray.errors import PrefrayError
from prefray.rollout.judges.factory import judge_digest
from prefray.rollout.judges.function import JudgeFunction
from prefray.spec.data import DataReader
from prefray.spec.defaults import default_rate, default_share
from prefray.spec.generation import GenerationSpec, prepare_generation
from prefray.spec.models import Models, locate_models
from prefray.spec.online import OfflineShare, prompts_per_batch, rows_digest

SCORING_ROWS = 64
"""For each worker, in a batch that is only scored."""
EVALUATIONS = 4


@dataclass(frozen=True)
class RunSpec:
    """A run's config with its models and its data."""

    config: Config
    models: Models
    train: PairSet
    """For an online run, its prompts: pairs whose replies are empty."""
    eval: PairSet | None
    order: Order
    report: dict[str, Any]
    """The account of the data, as `check --json` and summary.json give it."""
    generation: GenerationSpec | None = None
    offline_share: OfflineShare | None = None
    digests: dict[str, str] = field(default_factory=dict)
    """Of what an online run depends on besides `train` and `eval`, by its key in run.json."""

    @property
    def steps(self) -> int:
        return self.order.steps

    @property
    def eval_interval(self) -> int:
        """By default, evaluating takes no more than a tenth of the training's time, or so."""
        order, held_out = self.order, len(self.eval or [])
        held_out += len(self.generation.held_out) if self.generation else 0
        affordable = 3 * held_out // order.pairs_per_batch
        default = min(order.steps_per_epoch, max(-(-order.steps // EVALUATIONS), affordable, 1))
        return self.config.eval.every or default

    def scoring_order(self, pairs: PairSet) -> list[Indices]:
        """The batches in which the trainer scores a whole set."""
        return by_rows(pairs, SCORING_ROWS * self.config.trainer.workers)

    @property
    def trained_sets(self) -> list[PairSet]:
        return [self.train, self.offline_share.pairs] if self.offline_share else [self.train]

    @property
    def longest_pair(self) -> int:
        """The most tokens of a prompt with two replies, which always share a pack."""
        sizes = [int(pairs.tokens().max()) for pairs in self.trained_sets]
        if self.generation and (online := self.config.online):
            replies = online.samples if online.pairs == "all" else 2
            row = self.generation.longest_sequence
            sizes.append(row + (replies - 1) * min(row, online.max_new_tokens))
        return max(sizes)

    @cached_property
    def longest_sequence(self) -> int:
        """The most tokens of a prompt with one reply."""
        read = max(
            pairs.longest_sequence() for pairs in filter(None, [*self.trained_sets, self.eval])
        )
        if self.config.loss.unit == "thumbs":  # Its KL estimate puts replies after other prompts.
            sides = (self.train.column(f"{side}_length").max() for side in ("prompt", "chosen"))
            read = max(read, min(self.models.max_length, int(sum(sides))))
        return max(read, self.generation.longest_sequence if self.generation else 0)


def prepare_run(
    config: Config,
    train_data: Any = None,
    eval_data: Any = None,
    judge: JudgeFunction | None = None,
    with_weights: bool = True,
) -> RunSpec:
    """Rows from Python take the place of the config's sources."""
    refuse_stages(config)
    config = without_replaced_sources(config, train_data, eval_data)
    refuse_unused(config, train_data, eval_data, judge)
    models, online, seed = locate_models(config, with_weights), config.online, config.seed
    unit = config.loss.unit
    reader = DataReader(config.data, models, config.cache_dir, unit, train_data, eval_data)
    room = online.max_new_tokens if online else None
    train, held_out, report = reader.splits(seed, room, partial(default_share, config))
    if config.eval.every and not held_out:
        raise PrefrayError("eval.every has no effect without data.eval or data.eval_share")
    rate = config.train.learning_rate or default_rate(config, models.policy)
    resolved = [f"data.eval_share={report['eval_share']}", f"train.learning_rate={rate}"]
    config = load_config(config, resolved)
    order = order_of(train, config)
    report["pairs_per_epoch"] = order.mixture.quotas
    report["unit"] = "prompts" if online else unit
    spec = RunSpec(config, models, train, held_out, order, report)
    if online:
        return as_online(spec, reader, judge)
    if settings := config.eval.win_rate:
        if not held_out:
            raise PrefrayError("eval.win_rate has no effect without data.eval or data.eval_share")
        prompts, report["offline"] = reader.again(held_out, settings.max_new_tokens), None
        return replace(spec, generation=prepare_generation(settings, models, seed, judge, prompts))
    return spec


def as_online(spec: RunSpec, reader: DataReader, judge: JudgeFunction | None) -> RunSpec:
    """Complete a spec whose data has been read as prompts."""
    config, online, held_out, share = spec.config, spec.config.online, spec.eval, None
    assert online
    generation = prepare_generation(online, spec.models, config.seed, judge, held_out, spec.train)
    digests = {"judge": judge_digest(online.judge, judge), "prompts": rows_digest(spec.train)}
    if held_out:
        digests["held_out_prompts"] = rows_digest(held_out)
    if online.offline_share:
        share = OfflineShare(reader, online, held_out, config.train.batch_size, config.seed)
        digests["offline_pairs"] = share.digest
    spec.report["offline"] = share and share.report
    pairs = reader.pairs_of(held_out) if held_out else None
    return replace(spec, eval=pairs, generation=generation, offline_share=share, digests=digests)


def order_of(pairs: PairSet, config: Config) -> Order:
    data, train, size = config.data, config.train, config.train.batch_size
    edges = row_edges(pairs) if train.batch_unit == "row" else np.arange(len(pairs) + 1)
    mixture = Mixture(pairs.column("source")[edges[:-1]], data.train, config.seed, data.shuffle)
    return Order(
        mixture, edges, prompts_per_batch(config.online, size) if config.online else size, train
    )


def without_replaced_sources(config: Config, train_data: Any, eval_data: Any) -> Config:
    given = {"train": train_data, "eval": eval_data}
    return load_config(config, [f"data.{k}=[]" for k, rows in given.items() if rows is not None])


def refuse_unused(config: Config, train_data: Any, eval_data: Any, judge: object) -> None:
    data = config.data
    if not data.train and train_data is None:
        raise PrefrayError("data.train is required")
    if eval_data is not None and isinstance(data.eval_share, float):
        raise PrefrayError("data.eval_share has no effect when eval_data is given")
    if data.corrections and (config.online or config.loss.unit != "pairs"):
        raise PrefrayError("data.corrections has no effect: it is for offline runs on pairs")
    if judge is not None and not config.generation:
        raise PrefrayError("judge= has no effect without the section online or eval.win_rate")
