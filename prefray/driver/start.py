"""Note what the model does before training, to set beside what it does after."""

from typing import Any

import numpy as np

from prefray.data.groups import Ids
from prefray.data.pairset import PairSet
from prefray.data.text import readable, row_of
from prefray.driver.context import LoopContext
from prefray.driver.evaluate import policy_scores
from prefray.rollout.requests import stop_ids
from prefray.spec.run import RunSpec
from prefray.workers.trainer import TrainerWorker

PROMPTS, MOST_TOKENS, LONGEST_PROMPT = 4, 96, 512


def note_start(context: LoopContext) -> None:
    config, state = context.spec.config, context.state
    start: dict[str, Any] = {"replies": replies(context)}
    if state.eval_reference and not config.starts_at_chance:
        found = policy_scores(context, state.eval_reference, "Evaluating the starting model")
        start["results"] = context.objective.results(*found)[0].numpy()
    state.start = start


def shown_pairs(spec: RunSpec) -> tuple[PairSet, list[int]]:
    """A few with different prompts, held out if any are. None if a win rate has samples."""
    pairs = spec.eval or spec.train
    if spec.config.is_reward or (spec.generation and spec.generation.held_out):
        return pairs, []
    firsts = np.sort(np.unique(pairs.column("prompt_key"), return_index=True)[1])
    lengths = pairs.column("prompt_length")[firsts]
    usable = firsts[lengths <= min(LONGEST_PROMPT, spec.models.max_length * 3 // 4)]
    return pairs, usable[:PROMPTS].tolist()


def replies(context: LoopContext) -> list[dict[str, Any]]:
    spec, tokenizer = context.spec, context.spec.models.tokenizer
    pairs, shown = shown_pairs(spec)
    if not shown:
        return []
    prompts = [pair.prompt for pair in pairs.take(shown)]
    stops = stop_ids(spec.models.policy, tokenizer)
    online = spec.config.online
    usual = online.max_new_tokens if online else 2 * int(pairs.column("chosen_length").max())
    tokens = min(MOST_TOKENS, usual, spec.models.max_length - max(map(len, prompts)))
    written: list[Ids] = context.actors.trainers.call(TrainerWorker.reply, prompts, tokens, stops)
    return [
        {
            "text": tokenizer.decode(ids.tolist(), skip_special_tokens=True),
            "tokens": len(ids),
            "ended": int(ids[-1]) in stops,
        }
        for ids in written
    ]


def before_and_after(context: LoopContext) -> list[dict[str, Any]]:
    """For summary.json. A run that began in format 1 has no replies from before."""
    pairs, shown = shown_pairs(context.spec)
    before = context.state.start.get("replies") or [None] * len(shown)
    return [
        {
            "row": pairs.cell("row", index),
            "held_out": pairs is context.spec.eval,
            "prompt": readable(row_of(pairs, index)["prompt"]),
            "before": first,
            "after": last,
        }
        for index, first, last in zip(shown, before, replies(context), strict=False)
    ]
