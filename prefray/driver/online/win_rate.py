"""The policy against the starting model, on held-out prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prefray.console import say
from prefray.data.prompts import Prompt
from prefray.driver.online.rollout_workers import RolloutWorkers
from prefray.rollout.engines.base import Sample
from prefray.rollout.records import sample_record
from prefray.rollout.winrate import mean, win_rate

START, POLICY = (0, 0), (0, 1)
"""Occasions for seeds. Training's are its steps, from 1. One seed would give like replies."""
CHUNK = 64
"""Prompts for one call, which has to end within `cluster.timeout`."""
KEPT_SAMPLES = 64


class WinRateResult(NamedTuple):
    """The win rate with its interval, and some of the replies behind it."""

    metrics: dict[str, float | None]
    samples: list[dict[str, Any]]


class WinRateEvaluator:
    """Keeps the starting model's replies, and has the judge compare later ones with them."""

    def __init__(self, rollout_workers: RolloutWorkers, prompts: Sequence[Prompt]) -> None:
        """The generators must hold the starting model."""
        self.rollout_workers = rollout_workers
        self.chunks = [prompts[at : at + CHUNK] for at in range(0, len(prompts), CHUNK)]
        self.rivals = self.replies(START)

    def replies(self, occasion: tuple[int, int]) -> list[list[Sample]]:
        calls = [
            self.rollout_workers.write(c, 1, *occasion, index)
            for index, c in enumerate(self.chunks)
        ]
        return [[sample for (sample,) in call.result()] for call in calls]

    def evaluate(self) -> WinRateResult:
        """With the weights that the generators have now."""
        own, cases, verdicts = self.replies(POLICY), [], []
        for prompts, *sides in zip(self.chunks, own, self.rivals, strict=True):
            asked, call = self.rollout_workers.judge(prompts, list(zip(*sides, strict=True)))
            cases += asked
            verdicts += call.result()
        if errors := [verdict.error for verdict in verdicts if verdict.error]:
            say(f"The judge failed on {len(errors)} held-out prompts: {errors[-1]:.300}")
        lengths = {
            name: mean([len(sample.ids) for chunk in side for sample in chunk])
            for name, side in [("length", own), ("start_length", self.rivals)]
        }
        samples = list(map(sample_record, cases[:KEPT_SAMPLES], verdicts))
        return WinRateResult(win_rate(verdicts) | lengths, samples)
