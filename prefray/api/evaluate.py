"""`prefray eval`: a saved model's measures on held-out pairs, and its win rate."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prefray.api.export import Step, export, kept_step
from prefray.cluster.actor import gather
from prefray.cluster.connect import connected
from prefray.cluster.placement import Placement, precision_for, role_needs
from prefray.config import Config, ConfigLike, load_config
from prefray.config.stages import refuse_stages
from prefray.console import say, status
from prefray.data.groups import Scores
from prefray.data.order import by_rows
from prefray.data.pairset import PairSet
from prefray.driver.evaluate import pair_metrics, rounding_caveat
from prefray.driver.online.rollout_workers import RolloutWorkers
from prefray.driver.online.win_rate import WinRateEvaluator
from prefray.driver.reference_group import ReferenceGroup
from prefray.errors import PrefrayError
from prefray.model.objective import Guidance, Targets
from prefray.model.source import ModelSource
from prefray.rollout.judges.function import JudgeFunction
from prefray.rundir.identity import as_before
from prefray.rundir.output import RECORD, Output
from prefray.spec.data import DataReader, share_of_thumbs_up
from prefray.spec.defaults import default_share
from prefray.spec.generation import GenerationSpec, prepare_generation
from prefray.spec.models import Models, locate_models, refuse_other_vocabulary, saved_model
from prefray.spec.objective import objective_of
from prefray.spec.run import SCORING_ROWS, without_replaced_sources
from prefray.storage import PARTIAL, Folder
from prefray.workers.exact import fits_in_fp32
from prefray.workers.generator import GeneratorWorker


def evaluate(
    config: ConfigLike,
    *,
    model: str | PathLike[str] | Folder | None = None,
    step: Step = None,
    eval_data: Any = None,
    judge: JudgeFunction | None = None,
) -> dict[str, Any]:
    """Measure a saved model against the starting one, `model.name`. Nothing is written.

    Args:
        config: As for `train`. With `online` or `eval.win_rate`, the result has the win rate.
        model: A folder or a hub id, of a model or an adapter. By default, the run's own.
        step: In place of `model`, an update of the run that has a checkpoint, or `best`.
        eval_data: A list of rows, a Dataset or a DataFrame, in place of `data.eval`.
        judge: A function or a class, in place of the config's judge.
    """
    settings = without_replaced_sources(load_config(config), None, eval_data)
    refuse_stages(settings)
    if (before := recorded(settings)) is not settings:
        settings = as_before(settings, before)
    if judge is not None and not settings.generation:
        settings = load_config(settings, ["eval.win_rate={}"])
    with exported_step(settings, model, step) as place, saved_model(settings, place) as saved:
        with status("Preparing the data"):
            models = locate_models(settings)
            pairs, prompts = held_out(settings, models, eval_data)
        generation = settings.generation and prepare_generation(
            settings.generation, models, settings.seed, judge, prompts
        )
        refuse_other_vocabulary(saved, models.policy)
        say("Starting Ray and loading the models")
        with connected():
            needs = role_needs(load_config(settings, ["trainer.workers=1"]))
            placement = Placement(needs, settings.cluster)
            measures = on_pairs(settings, models, saved, pairs, placement) if pairs else {}
            if generation:
                measures |= against_start(settings, models, saved, generation, placement)
            return measures


@contextmanager
def exported_step(
    config: Config, model: str | PathLike[str] | Folder | None, step: Step
) -> Iterator[str | PathLike[str] | Folder | None]:
    """In the output if that is on a disk, since every node can read there."""
    if step is None:
        yield model
        return
    if model:
        raise PrefrayError("give a model or a step, not both")
    output = Output(config.output)
    kept_step(output, step)
    inside = output.folder if isinstance(output.folder, Path) else None
    with tempfile.TemporaryDirectory(PARTIAL, ".", inside) as folder:
        export(config.output, Path(folder, "model"), step=step)
        yield Path(folder, "model")


def recorded(config: Config) -> Config:
    """The config of the run in the output, with the hub commits and the date that it used."""
    output = Output(config.output)
    return output.recorded().config if (output.folder / RECORD).exists() else config


def held_out(
    config: Config, models: Models, eval_data: Any
) -> tuple[PairSet | None, PairSet | None]:
    """The held-out pairs, and the held-out prompts if the config generates."""
    reader = DataReader(
        config.data, models, config.cache_dir, config.loss.unit, eval_data=eval_data
    )
    room = config.generation.max_new_tokens if config.generation else None
    # An online run splits by its prompts and an offline one by its pairs, and so must this.
    by_prompts = reader.unit == "pairs" and (reader.has_eval or recorded(config).online)
    as_prompts = room if by_prompts else None
    found: PairSet | None = None
    if reader.has_eval:
        found = reader.checked(reader.read("eval", as_prompts))[0]
    elif config.data.eval_share and config.data.train:
        found = reader.splits(config.seed, as_prompts, partial(default_share, config)).held_out
    if not found:
        raise PrefrayError("there is nothing to evaluate on; set data.eval")
    if as_prompts:
        return reader.pairs_of(found), found
    return found, reader.again(found, room) if room else None


def on_pairs(
    config: Config, models: Models, saved: ModelSource, pairs: PairSet, placement: Placement
) -> dict[str, Any]:
    """Neither model needs an optimizer, so both take the reference's role, one after the other.

    They score in fp32, as an export is stored, unless there is no room for that.
    """
    both = [saved, models.reference] if models.reference else [saved]
    with placement.start("reference" if models.reference else "trainer") as workers:
        room = max(1, workers.request.gpus) if workers.request.gpus else 1 / len(workers.actors)
        workers.refuse_unseen([folder for model in both for folder in model.folders], "the model")
        fits = gather([actor.run(fits_in_fp32, m, room) for m in both for actor in workers.actors])
        precision = "fp32" if all(fits) else precision_for(config.model.precision, workers)
        group, order = ReferenceGroup(workers), by_rows(pairs, SCORING_ROWS * len(workers.actors))

        def scores(model: ModelSource) -> Scores:
            group.load(model, precision, pairs.longest_sequence())
            group.prepare(config.trainer)
            batches = map(pairs.batch, order)
            return np.concatenate(
                [group.score(b.groups).by_reply()[b.reply_numbers] for b in batches]
            )

        logps = scores(saved)
        reference = scores(models.reference) if models.reference else np.zeros_like(logps)
    summary = Output(config.output).summary()
    thumbs_up = summary.get("data", {}).get("thumbs_up", share_of_thumbs_up(pairs))
    objective = objective_of(config, thumbs_up=thumbs_up)
    guidance = Guidance(config.loss.flip_rate(summary.get("noise") or {}))
    targets = Targets.joined([Targets.of(pairs.batch(i), reference[i], guidance) for i in order])
    judged = objective, torch.from_numpy(logps), targets
    return pair_metrics(*judged) | (rounding_caveat(*judged) if precision == "bf16" else {})


def against_start(
    config: Config, models: Models, saved: ModelSource, spec: GenerationSpec, placement: Placement
) -> dict[str, Any]:
    with placement.start("generator") as generators, placement.start("judge") as judges:
        generators.refuse_unseen(saved.folders, "the model")
        precision = precision_for(config.model.precision, generators)
        workers = RolloutWorkers(generators, judges, spec, models.policy, precision)
        evaluator = WinRateEvaluator(workers, spec.held_out)
        gather(generators.call(GeneratorWorker.read, saved))
        outcome = evaluator.evaluate()
    if outcome.metrics["win_rate"] is None:
        raise PrefrayError("the judge failed on every prompt, so there is no win rate")
    return outcome.metrics | {"samples": outcome.samples}
