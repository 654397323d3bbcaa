"""Put a run's facts into words."""

from collections.abc import Iterator, Sequence
from typing import Any

from prefray.data.account import reasons
from prefray.model.memory import MemoryPlan
from prefray.report.noise import noise_lines


def data_lines(report: dict[str, Any]) -> Iterator[str]:
    unit = report["unit"]
    parts = [("Data", report, unit), ("Evaluation data", report["eval"], unit)]
    for title, part, items in [*parts, ("Offline data", report.get("offline"), "pairs")]:
        if part:
            forms = "; ".join(part["forms"])
            yield f"{title}: {part['pairs']:,} usable {items} from {part['rows']:,} rows ({forms})"
            if len(part["files"]) > 1:
                yield f"  read: {', '.join(file['name'] for file in part['files']):.500}"
            yield from (f"  skipped, {reason}" for reason in reasons(part, "skipped"))
            yield from (f"  kept, {reason}" for reason in reasons(part, "kept"))
    if report["eval_pairs"]:
        yield (
            f"{report['train_pairs']:,} {unit} to train on and {report['eval_pairs']:,} to evaluate"
            f" on, of which {report['eval_overlap']:,} have a prompt that is trained on"
        )
    if len(report["pairs_per_epoch"]) > 1:
        yield f"Pairs an epoch, by source: {', '.join(map(str, report['pairs_per_epoch']))}"


def setup_line(setup: dict[str, Any], plan: MemoryPlan) -> str:
    return (
        f"Training on the {'GPU' if setup['device'] == 'cuda' else 'CPU'} in {setup['precision']},"
        f" on the {setup['paths']['trainer']} path, with {plan_words(plan)};"
        f" {setup['reference_pairs_to_score']:,} pairs for a reference to score"
    )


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
    recomputed = " and recomputed activations" if plan.recompute else ""
    return f"packs of up to {plan.tokens_per_pack:,} tokens{recomputed}"


def update_words(metrics: dict[str, Any]) -> str:
    if metrics["loss"] is None:
        return "no pairs"
    words = f"loss {metrics['loss']:.4f}, margin {metrics['rewards/margins']:.3f}"
    score = metrics.get("online/score")
    return words if score is None else f"{words}, score {score:.3f}"


def eval_line(values: dict[str, Any], prefix: str = "") -> str:
    found = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    parts = []
    if "accuracy" in found:
        parts.append(
            f"accuracy {percent(found['accuracy'])} and loss {found['loss']:.4f}"
            f" on {found['pairs']:,} held-out pairs"
        )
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
    if summary["stopped_early"]:
        yield f"A callback ended the run after update {summary['steps']:,}"
    if summary["eval"]:
        yield f"At the end: {eval_line(summary['eval'])}"
    yield from noise_lines(summary["noise"], length_line(summary.get("online", summary["data"])))


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
