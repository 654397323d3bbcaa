"""Score a run's data before training, and form the second opinion of its labels."""

import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import transformers

from prefray.data.digest import text_digest
from prefray.driver.reference_scores import Prefetcher, ReferenceScores
from prefray.driver.score_cache import ScoreCache
from prefray.model.load import Precision
from prefray.model.source import ModelSource
from prefray.noise.opinion import Opinion
from prefray.report.progress import tracked
from prefray.spec.data import cache_folder


def open_cache(
    cache_dir: str | None, model: ModelSource, precision: Precision, device: str
) -> closing[ScoreCache]:
    scorer = cache_dir and text_digest(model.digest, precision, device, transformers.__version__)
    return closing(ScoreCache(cache_folder(cache_dir), scorer or ""))


def score_all(prefetcher: Prefetcher, sets: Sequence[ReferenceScores]) -> dict[str, Any]:
    """Each batch goes into the cache at once, so a pass that is stopped goes on from there.

    Returns the seconds at which the first and the last batch of the first set were done.
    """
    started, times = time.monotonic(), list[float]()
    for scores in sets:
        batches = scores.unknown_batches()
        title = "Scoring with the reference" if scores.has_reference else "Reading the replies"
        for _ in tracked(title, prefetcher.batches(scores, batches), len(batches)):
            times += [time.monotonic() - started] * (scores is sets[0])
    return {"batches": len(times), "first": times[0], "last": times[-1]} if times else {}


def form_opinion(opinion: Opinion, scores: ReferenceScores) -> None:
    """From the pairs whose states are known. The states are then given up."""
    if states := scores.states:
        known = scores.needed & states.known[scores.slots].all(1)
        opinion.form(lambda pairs: states.differences(scores.slots[pairs]), known)
        scores.states = None
