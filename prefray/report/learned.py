"""Whether a run has learned anything: the first thing that its results say."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from prefray.config import Config
from prefray.report.intervals import Interval, difference, mean_of, wilson

type Line = dict[str, Any]
LEAST_MARGIN, LEAST_LOSS_GAIN = 0.002, 0.002
"""Below these, the model writes what it wrote before, whatever the signs of its margins."""
LEAST_UNSEEN = 30
HEADLINES = {
    "yes": "The model learned",
    "unclear": "There is no clear sign that the model learned",
    "nothing": "The model learned nothing",
    "worse": "The model got worse",
    "unknown": "It is not known whether the model learned",
}


def verdict(
    config: Config, held_out: Line, evaluation: Line, updates: Sequence[Line], epoch_steps: float
) -> Line:
    """`learned` in summary.json. `held_out` is what held_out.json has, if there is one."""
    found = measured(held_out, evaluation) or while_training(config, updates, epoch_steps)
    latest = [line.get("rewards/margins") for line in updates[-max(1, len(updates) // 10) :]]
    margins = [
        m for m in [evaluation.get("rewards/margins"), *latest] if isinstance(m, int | float)
    ]
    is_still = config.is_own_reference and bool(margins) and max(map(abs, margins)) < LEAST_MARGIN
    if found.get("measure") == "loss":
        is_still = abs(found["value"] - found["start"]) < LEAST_LOSS_GAIN
    return {"verdict": "unknown"} | found | ({"verdict": "nothing"} if is_still else {})


def measured(held_out: Line, evaluation: Line) -> Line:
    if (rate := evaluation.get("win_rate")) is not None:
        ends = evaluation["win_rate_low"], evaluation["win_rate_high"]
        return against_chance(
            "win rate", Interval(rate, *ends), f"{evaluation['prompts']:,} held-out prompts"
        )
    if not held_out:
        if not is_share(accuracy := evaluation.get("accuracy", -1)):
            return {}
        count = evaluation["pairs"]
        return against_chance("accuracy", wilson(accuracy, count), f"{count:,} held-out examples")
    measure, on = held_out["measure"], f"{len(held_out['results']):,} held-out {held_out['unit']}"
    if not (own := mean_of(held_out, held_out["results"], measure == "accuracy")):
        return {}
    if not (held_out["start"] and (gain := difference(held_out, held_out["start"]))):
        return against_chance(measure, own, on) if measure == "accuracy" else {}
    better, worse = (gain.high < 0, gain.low > 0)[:: 1 if measure == "loss" else -1]
    start = own.value - gain.value
    return {
        "verdict": decided(better, worse),
        "measure": measure,
        **own._asdict(),
        "start": start,
        "on": on,
    }


def while_training(config: Config, updates: Sequence[Line], epoch_steps: float) -> Line:
    """In the first epoch, a batch's accuracy is from before the model has trained on it."""
    unseen = [line for line in updates if config.online or line["step"] <= epoch_steps]
    later = [
        line for line in unseen[len(unseen) // 2 :] if is_share(line.get("rewards/accuracies"))
    ]
    counts = [line.get("pairs") or 1 for line in later]
    if sum(counts) < LEAST_UNSEEN or not config.starts_at_chance:
        return {}
    accuracy = fmean((line["rewards/accuracies"] for line in later), counts)
    on = f"{sum(counts):,} training examples, from before it trained on them"
    found = against_chance("accuracy", wilson(accuracy, sum(counts)), on)
    # Later epochs may have done what the first did not.
    return found if found["verdict"] == "yes" or len(unseen) == len(updates) else {}


def is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def against_chance(measure: str, found: Interval, on: str) -> Line:
    answer = decided(found.low > 0.5, found.high < 0.5)
    return {"verdict": answer, "measure": measure, **found._asdict(), "start": 0.5, "on": on}


def decided(better: bool, worse: bool) -> str:
    return "yes" if better else "worse" if worse else "unclear"


def shown(measure: str, value: float) -> str:
    return f"{value:.3f}" if measure == "loss" else f"{value:.1%}"


def verdict_detail(learned: Line) -> str:
    sentences = []
    if learned["verdict"] == "nothing":
        sentences.append(
            "It has hardly moved from its start, so raise train.learning_rate or train for longer"
        )
    if measure := learned.get("measure"):
        value, low, high, start = (
            shown(measure, learned[k]) for k in ("value", "low", "high", "start")
        )
        sentences.append(
            f"Its {measure} is {value} (95%: {low} to {high}) on {learned['on']},"
            f" against {start} at the start"
        )
    return ". ".join(sentences) or "Too little was held out; set data.eval or data.eval_share"
