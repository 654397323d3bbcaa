"""`prefray eval`: a saved model's measures on held-out pairs, and its win rate."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

import numpy as np
import torch

from prefray.cluster.actor import gather
from prefray.cluster.connect import connected
from prefray.cluster.placement import Placement, precision_for
from prefray.config import Config, ConfigLike, load_config
from prefray.config.online import GenerationConfig, OnlineConfig
from prefray.console import say, status
from prefray.data.order import in_order
from prefray.data.pairs import Logps
from prefray.data.pairset import PairSet
from prefray.driver.evaluate import BATCH_PAIRS, pair_metrics, rounding_caveat
from prefray.driver.online.rollout_workers import RolloutWorkers
from prefray.driver.online.win_rate import WinRateEvaluator
from prefray.driver.reference_group import load_frozen, score_shared
from prefray.errors import PrefrayError
from prefray.model.objective import Guidance, Objective, Targets
from prefray.model.source import ModelSource
from prefray.rollout.judges.function import JudgeFunction
from prefray.rundir.identity import as_before
from prefray.rundir.output import RECORD, Output
from prefray.spec.models import refuse_other_vocabulary, saved_model
from prefray.spec.run import RunSpec, prepare_run
from prefray.storage import Folder
from prefray.workers.exact import fits_in_fp32
from prefray.workers.generator import GeneratorWorker


def evaluate(
    config: ConfigLike,
    *,
    model: str | PathLike[str] | Folder | None = None,
    eval_data: Any = None,
    judge: JudgeFunction | None = None,
) -> dict[str, Any]:
    """Measure a saved model against the starting one, `model.name`. Nothing is written.

    Args:
        config: As for `train`. With `online` or `eval.win_rate`, the result has the win rate.
        model: A folder or a hub id, of a model or an adapter. By default, the run's own.
        eval_data: A list of rows, a Dataset or a DataFrame, in place of `data.eval`.
        judge: A function or a class, in place of the config's judge.
    """
    settings = as_recorded(load_config(config))
    if judge is not None and not settings.generation:
        settings = load_config(settings, ["eval.win_rate={}"])
    with saved_model(settings, model) as saved:
        with status("Preparing the data"):
            spec = held_out_spec(settings, eval_data, judge)
        refuse_other_vocabulary(saved, spec.policy)
        say("Starting Ray and loading the models")
        with connected():
            placement = Placement(spec.config)
            measures = on_pairs(spec, spec.eval, saved, placement) if spec.eval else {}
            return measures | (against_start(spec, saved, placement) if spec.generation else {})


def as_recorded(config: Config) -> Config:
    """With the hub's models at the commits that the run used."""
    output = Output(config.output)
    return as_before(config, output.recorded()[0]) if (output.folder / RECORD).exists() else config


def held_out_spec(config: Config, eval_data: Any, judge: JudgeFunction | None) -> RunSpec:
    """A job with nothing of training but the data that the held-out part may be split from."""
    data, generation = config.data, config.generation
    if not (data.eval or data.eval_share or eval_data is not None):
        raise PrefrayError("there is nothing to evaluate on; set data.eval")
    if isinstance(eval_data, Iterator):
        eval_data = list(eval_data)
    # An online job reads prompts alone as well as pairs. But it splits by its prompts, and an
    # offline one by its usable pairs, so a split has to be made as the run made it.
    as_online = True
    if data.eval or eval_data is not None:
        data = data.model_copy(update={"train": data.eval, "eval_share": None})
    else:
        output = Output(config.output)
        as_online = bool(
            (output.recorded()[0] if (output.folder / RECORD).exists() else config).online
        )
    settings = generation and generation.model_dump(include=set(GenerationConfig.model_fields))
    online = OnlineConfig(**settings) if settings and as_online else None
    win_rate = GenerationConfig(**settings) if settings and not as_online else None
    changes = {
        "data": data,
        "online": online,
        "eval": config.eval.model_copy(update={"win_rate": win_rate}),
        "trainer": config.trainer.model_copy(update={"workers": 1}),
    }
    return prepare_run(config.model_copy(update=changes), eval_data, eval_data, judge)


def on_pairs(
    spec: RunSpec, pairs: PairSet, saved: ModelSource, placement: Placement
) -> dict[str, Any]:
    """Neither model needs an optimizer, so both take the reference's role, one after the other.

    They score in fp32, as an export is stored, unless there is no room for that.
    """
    with placement.start("reference" if spec.reference else "trainer") as workers:
        room = max(1, workers.request.gpus) if workers.request.gpus else 1 / len(workers.actors)
        workers.refuse_unseen(saved.folders + (spec.reference or saved).folders, "the model")
        models = filter(None, [saved, spec.reference])
        fits = gather(
            [actor.run(fits_in_fp32, m, room) for m in models for actor in workers.actors]
        )
        exact = spec.config.model.model_copy(update={"precision": "fp32"})
        config = spec.config.model_copy(update={"model": exact}) if all(fits) else spec.config
        is_rounded = precision_for(config, workers) == "bf16"

        def scores(model: ModelSource) -> Logps:
            load_frozen(workers, model, config, spec.longest_row)
            batches = in_order(pairs, BATCH_PAIRS * len(workers.actors))
            return np.concatenate([score_shared(workers, pairs.take(batch)) for batch in batches])

        logps = torch.from_numpy(scores(saved))
        reference = scores(spec.reference) if spec.reference else np.zeros(logps.shape, np.float32)
    loss = spec.config.loss
    noise = Output(spec.config.output).summary().get("noise", {}) if loss.epsilon == "auto" else {}
    targets = Targets.of(pairs, reference, Guidance(loss.flip_rate(noise)))
    caveat = rounding_caveat(Objective(loss), logps, targets) if is_rounded else {}
    return pair_metrics(Objective(loss), logps, targets) | caveat


def against_start(spec: RunSpec, saved: ModelSource, placement: Placement) -> dict[str, Any]:
    assert spec.generation
    with placement.start("generator") as generators, placement.start("judge") as judges:
        generators.refuse_unseen(saved.folders, "the model")
        rollout_workers = RolloutWorkers(
            generators, judges, spec.generation, spec.policy, precision_for(spec.config, generators)
        )
        evaluator = WinRateEvaluator(rollout_workers, spec.generation.held_out)
        gather(generators.call(GeneratorWorker.read, saved))
        outcome = evaluator.hold()
    if outcome.metrics["win_rate"] is None:
        raise PrefrayError("the judge failed on every prompt, so there is no win rate")
    return outcome.metrics | {"samples": outcome.samples}
