"""`prefray eval`: a saved model's measures on held-out pairs, and its win rate."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

import numpy as np
import torch

from prefray.cluster.actor import gather
from prefray.cluster.connect import connected
from prefray.config import Config, ConfigLike, load_config
from prefray.config.online import GenerationConfig, OnlineConfig
from prefray.data.order import in_order
from prefray.data.pairs import Logps
from prefray.data.pairset import PairSet
from prefray.driver.evaluate import BATCH_PAIRS, pair_metrics, rounding_caveat
from prefray.driver.identity import as_before
from prefray.driver.job import Job, prepare_job
from prefray.driver.models import refuse_other_vocabulary, saved_model
from prefray.driver.online.contest import Contest
from prefray.driver.online.panel import Panel
from prefray.driver.output import RECORD, Output
from prefray.driver.references import become, score_shared
from prefray.driver.staff import Staff, precision_for
from prefray.errors import PrefrayError
from prefray.model.locate import Located
from prefray.model.objective import Guidance, Objective, Targets
from prefray.online.judges.function import JudgeFunction
from prefray.report.console import say, status
from prefray.roles.exact import fits_in_fp32
from prefray.roles.generator import Generator
from prefray.storage import Folder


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
            job = held_out_job(settings, eval_data, judge)
        refuse_other_vocabulary(saved, job.policy)
        say("Starting Ray and loading the models")
        with connected():
            staff = Staff(job.config)
            measures = on_pairs(job, job.eval, saved, staff) if job.eval else {}
            return measures | (against_start(job, saved, staff) if job.generation else {})


def as_recorded(config: Config) -> Config:
    """With the hub's models at the commits that the run used."""
    output = Output(config.output)
    return as_before(config, output.recorded()[0]) if (output.folder / RECORD).exists() else config


def held_out_job(config: Config, eval_data: Any, judge: JudgeFunction | None) -> Job:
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
    return prepare_job(config.model_copy(update=changes), eval_data, eval_data, judge)


def on_pairs(job: Job, pairs: PairSet, saved: Located, staff: Staff) -> dict[str, Any]:
    """Neither model needs an optimizer, so both take the reference's role, one after the other.

    They score in fp32, as an export is stored, unless there is no room for that.
    """
    with staff.hire("reference" if job.reference else "trainer") as team:
        room = max(1, team.request.gpus) if team.request.gpus else 1 / len(team.actors)
        team.refuse_unseen(saved.folders + (job.reference or saved).folders, "the model")
        models = filter(None, [saved, job.reference])
        fits = gather([actor.run(fits_in_fp32, m, room) for m in models for actor in team.actors])
        exact = job.config.model.model_copy(update={"precision": "fp32"})
        config = job.config.model_copy(update={"model": exact}) if all(fits) else job.config
        is_rounded = precision_for(config, team) == "bf16"

        def scores(model: Located) -> Logps:
            become(team, model, config, job.longest_row)
            batches = in_order(pairs, BATCH_PAIRS * len(team.actors))
            return np.concatenate([score_shared(team, pairs.take(batch)) for batch in batches])

        logps = torch.from_numpy(scores(saved))
        reference = scores(job.reference) if job.reference else np.zeros(logps.shape, np.float32)
    loss = job.config.loss
    noise = Output(job.config.output).summary().get("noise", {}) if loss.epsilon == "auto" else {}
    targets = Targets.of(pairs, reference, Guidance(loss.flip_rate(noise)))
    caveat = rounding_caveat(Objective(loss), logps, targets) if is_rounded else {}
    return pair_metrics(Objective(loss), logps, targets) | caveat


def against_start(job: Job, saved: Located, staff: Staff) -> dict[str, Any]:
    assert job.generation
    with staff.hire("generator") as generators, staff.hire("judge") as judges:
        generators.refuse_unseen(saved.folders, "the model")
        panel = Panel(
            generators, judges, job.generation, job.policy, precision_for(job.config, generators)
        )
        contest = Contest(panel, job.generation.held_out)
        gather(generators.call(Generator.read, saved))
        outcome = contest.hold()
    if outcome.metrics["win_rate"] is None:
        raise PrefrayError("the judge failed on every prompt, so there is no win rate")
    return outcome.metrics | {"samples": outcome.samples}
