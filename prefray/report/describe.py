"""Put a run's facts into words."""

from collections.abc import Iterator, Sequence
from typing import Any

from prefray.data.account import reasons
from prefray.model.memory import Plan


def data_lines(report: dict[str, Any]) -> Iterator[str]:
    for title, part in [("Data", report), ("Evaluation data", report["eval"])]:
        if part:
            forms = "; ".join(part["forms"])
            yield f"{title}: {part['pairs']:,} usable pairs from {part['rows']:,} rows ({forms})"
            if len(part["files"]) > 1:
                yield f"  read: {', '.join(file['name'] for file in part['files']):.500}"
            yield from (f"  skipped, {reason}" for reason in reasons(part, "skipped"))
            yield from (f"  kept, {reason}" for reason in reasons(part, "kept"))
    if report["eval_pairs"]:
        yield (
            f"{report['train_pairs']:,} pairs to train on and {report['eval_pairs']:,} to evaluate"
            f" on, of which {report['eval_overlap']:,} have a prompt that is trained on"
        )
    if len(report["pairs_per_epoch"]) > 1:
        yield f"Pairs an epoch, by source: {', '.join(map(str, report['pairs_per_epoch']))}"


def setup_line(setup: dict[str, Any], plan: Plan) -> str:
    return (
        f"Training on the {'GPU' if setup['device'] == 'cuda' else 'CPU'} in {setup['precision']},"
        f" on the {setup['paths']['trainer']} path, with {plan_words(plan)};"
        f" {setup['reference_pairs_to_score']:,} pairs for a reference to score"
    )


def landing_line(role: str, sites: Sequence[Any]) -> str:
    nodes: dict[str, list[str]] = {}
    for site in sites:
        nodes.setdefault(f"node {site.node:.8} at {site.address}", []).append("+".join(site.gpus))
    places = (
        f"{len(gpus)} on {node}" + (f" (GPU {', '.join(gpus)})" if any(gpus) else "")
        for node, gpus in nodes.items()
    )
    return f"  {role}: {'; '.join(places)}"


def plan_words(plan: Plan) -> str:
    recomputed = " and recomputed activations" if plan.recompute else ""
    return f"packs of up to {plan.tokens_per_pack:,} tokens{recomputed}"


def update_words(metrics: dict[str, Any]) -> str:
    if metrics["loss"] is None:
        return "no pairs"
    return f"loss {metrics['loss']:.4f}, margin {metrics['rewards/margins']:.3f}"


def eval_line(values: dict[str, Any], prefix: str = "") -> str:
    accuracy, loss, pairs = (values[prefix + name] for name in ("accuracy", "loss", "pairs"))
    return f"accuracy {percent(accuracy)} and loss {loss:.4f} on {pairs:,} held-out pairs"


def length_line(report: dict[str, Any]) -> str:
    if report["chosen_longer"] is None:
        return "No pair has a winner that differs in length"
    return f"The chosen reply is the longer in {percent(report['chosen_longer'])} of the pairs"


def result_lines(summary: dict[str, Any]) -> Iterator[str]:
    if summary["eval"]:
        yield f"At the end: {eval_line(summary['eval'])}"
    noise, finding = summary["noise"], "not determined"
    if noise["determined"]:
        finding = f"{noise['epsilon']:.2f} (95%: {noise['low']:.2f} to {noise['high']:.2f})"
    # A taste for length is learned rather than detected, so the two are shown together.
    yield f"Unexplained label noise: {finding}. {length_line(summary['data'])}"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
