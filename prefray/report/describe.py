"""Put a run's facts into words."""

from collections.abc import Iterator, Sequence
from textwrap import shorten
from typing import Any

from prefray.model.memory import MemoryPlan
from prefray.model.score import ScoringPath
from prefray.report.learned import HEADLINES, verdict_detail
from prefray.report.noise import noise_lines

SHOWN_CHARS = 110


def setup_line(setup: dict[str, Any], plan: MemoryPlan, rate: float | None) -> str:
    return (
        f"Training on the {'GPU' if setup['device'] == 'cuda' else 'CPU'} in {setup['precision']},"
        f" on the {setup['paths']['trainer']} path, with {plan_words(plan)}, at a learning rate of"
        f" {rate:g}"
    )


def kernels_line(path: ScoringPath) -> str:
    attention = "the model's own" if path.attention == "plain" else path.attention
    compiled = f"{path.compiled_layers} of {path.layers}" if path.compiled_layers else "no"
    failure = f"; compiling failed with {path.compile_failure}" if path.compile_failure else ""
    return f"The trainer ran {attention} attention, with {compiled} layers compiled{failure}"


def location_line(role: str, locations: Sequence[Any]) -> str:
    nodes: dict[str, list[str]] = {}
    for location in locations:
        nodes.setdefault(f"node {location.node:.8} at {location.address}", []).append(
            "+".join(location.gpus)
        )
    places = (
        f"{len(gpus)} on {node}" + (f" (GPU {', '.join(gpus)})" if any(gpus) else "")
        for node, gpus in nodes.items()
    )
    return f"  {role}: {'; '.join(places)}"


def plan_words(plan: MemoryPlan) -> str:
    recomputed = f" and recomputed{', offloaded' * plan.offload} activations" * plan.recompute
    return f"packs of up to {plan.tokens_per_pack:,} tokens{recomputed}"


def update_words(metrics: dict[str, Any]) -> str:
    if metrics["loss"] is None:
        return "no pairs"
    margin = metrics.get("rewards/margins")
    words = f"loss {metrics['loss']:.4f}" + ("" if margin is None else f", margin {margin:.3f}")
    score = metrics.get("online/score")
    return words if score is None else f"{words}, score {score:.3f}"


def eval_line(values: dict[str, Any], prefix: str = "", unit: str = "pairs") -> str:
    found = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    parts = []
    if "loss" in found:
        accuracy = f"accuracy {percent(found['accuracy'])} and " if "accuracy" in found else ""
        parts.append(f"{accuracy}loss {found['loss']:.4f} on {found['pairs']:,} held-out {unit}")
    if found.get("below_rounding"):
        parts.append("the model has moved too little for bf16 to measure this")
    if "win_rate" in found:
        rate, low, high = (percent(found[f"win_rate{end}"]) for end in ("", "_low", "_high"))
        parts.append(
            f"win rate {rate} (95%: {low} to {high}) over the starting model,"
            f" on {found['prompts']:,} held-out prompts"
        )
    return "; ".join(parts)


def length_line(report: dict[str, Any]) -> str:
    if report["chosen_longer"] is None:
        return "No pair has a winner that differs in length"
    return f"The chosen reply is the longer in {percent(report['chosen_longer'])} of the pairs"


def result_lines(summary: dict[str, Any]) -> Iterator[str]:
    if learned := summary.get("learned"):
        yield f"{HEADLINES[learned['verdict']]}. {verdict_detail(learned)}"
    if summary["stopped_early"]:
        yield f"A callback ended the run after update {summary['steps']:,}"
    if summary["eval"]:
        unit = summary["data"]["unit"].replace("prompts", "pairs")
        yield f"At the end: {eval_line(summary['eval'], unit=unit)}"
    if (best := summary.get("best_step")) not in (None, summary["steps"]):
        yield f"The best evaluation was after update {best:,}; prefray export --step best writes it"
    if summary["noise"]:
        yield from noise_lines(
            summary["noise"], length_line(summary.get("online", summary["data"]))
        )


def sample_lines(samples: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Each on one short line. The report has them whole."""
    for sample in samples:
        yield shorten(sample["prompt"][-SHOWN_CHARS:], SHOWN_CHARS)
        for when in ("before", "after"):
            if reply := sample[when]:
                tokens = f"{reply['tokens']}{'' if reply['ended'] else '+'} tokens"
                yield f"  {when + ',':7} {tokens + ':':11} {shorten(reply['text'], SHOWN_CHARS)}"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
