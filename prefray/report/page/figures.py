"""Which charts the page has. One with nothing to draw is false, and is left out."""

import math
from collections import Counter
from statistics import fmean

from prefray.report.page.chart import Chart, Colour, Mark, Points
from prefray.report.page.read import Line, Run, measured, points, thinned

MOST_POINTS, MOST_DOTS = 60, 24
MARGIN_BINS = 36


def training(run: Run) -> list[Chart]:
    def both(name: str, held_out: str) -> list[Mark]:
        trained = curve(run.series(name), "blue", "training")
        return [*trained, joined(run.series(f"eval/{held_out}"), "orange", "held out")]

    doubts = run.config.loss.type == "auto"
    measure = "In training, doubted labels count less." if doubts else "Lower is better."
    since = "log-ratio to the reference" if run.config.uses_reference else "log-probability"
    return [
        Chart("Loss", measure, *both("loss", "loss")),
        Chart(
            "Accuracy",
            "How often a thumbs-up outranks a thumbs-down."
            if run.noun == "thumb"
            else "How often the model agrees with the label.",
            *both("rewards/accuracies", "accuracy"),
            shares="y",
            rule=0.5,
        ),
        Chart(
            "Rewards",
            "Beta times the head's output."
            if run.config.is_reward
            else f"Beta times a reply's {since}.",
            *curve(run.series("rewards/chosen"), "green", "chosen"),
            *curve(run.series("rewards/rejected"), "grey", "rejected"),
            rule=0,
        ),
        Chart(
            "Margin",
            "The chosen reply's reward less the rejected one's.",
            *both("rewards/margins", "rewards/margins"),
            rule=0,
        ),
        Chart("Gradient norm", "Before clipping.", *curve(run.series("grad_norm")), rule=0),
        Chart("Learning rate", "As scheduled.", joined(run.series("learning_rate")), rule=0),
    ]


def replies(run: Run) -> list[Chart]:
    def against_start(name: str) -> list[Mark]:
        return [
            *curve(run.series(f"online/{name}"), "blue", "training"),
            joined(run.series(f"eval/{name}"), "orange", "held out"),
            joined(run.series(f"eval/start_{name}"), "grey", "start"),
        ]

    frontier = means(points(run.updates.rows, "online/kl", "online/score"), MOST_DOTS // 2)
    return [
        Chart(
            "Score against KL",
            "What the judge's score has cost in drift.",
            joined(frontier),
            across="KL to the reference, in nats a reply",
        ),
        Chart(
            "Win rate",
            "Over the starting model, with its 95% interval.",
            band(run.series("eval/win_rate_low"), run.series("eval/win_rate_high"), "orange"),
            joined(run.series("eval/win_rate"), "orange"),
            shares="y",
            rule=0.5,
        ),
        Chart("Score", "The judge's mean.", *against_start("score")),
        Chart("Reply length", "Mean tokens.", *against_start("length"), rule=0),
        Chart("KL", "Drift from the reference, in nats a reply.", *curve(run.series("online/kl"))),
        Chart(
            "Finished replies",
            "Those that ended before the limit.",
            *curve(run.series("online/ended")),
            shares="y",
            rule=0,
        ),
    ]


def posterior(run: Run) -> Chart:
    noise = run.noise
    chances = [(rate / 100, chance) for rate, chance in enumerate(noise.get("posterior", ()))]
    inside = [point for point in chances if noise["low"] <= point[0] <= noise["high"]]
    return Chart(
        "Flip rate",
        "The chance of each rate, given the margins.",
        Mark("bars", "grey", chances, width=0.01),
        Mark("bars", "blue", inside, "95% interval", width=0.01),
        across="share of labels flipped",
        shares="xy",
        rule=0,
    )


def settling(run: Run) -> Chart:
    determined = (row for row in run.updates.rows if row.get("noise/determined"))
    return Chart(
        "How it settled",
        "The 95% interval, and the rate once determined.",
        band(run.series("noise/low"), run.series("noise/high"), "blue"),
        joined(points(determined, "step", "noise/epsilon")),
        shares="y",
        rule=0,
    )


def margins(run: Run) -> Chart:
    found = points(run.suspects.rows, "margin", "score")
    ordered = sorted(margin for margin, _ in found) or [0]
    # A few far margins would squeeze the rest, so the outermost bars take them in.
    low, high = ordered[len(ordered) // 200], ordered[-1 - len(ordered) // 200]
    width = max(high - low, abs(high) / 10, 0.1) / MARGIN_BINS

    def bars(colour: Colour, label: str, least_score: float) -> Mark:
        kept = (min(max(margin, low), high) for margin, score in found if score > least_score)
        counts = Counter(math.floor(margin / width) for margin in kept)
        heights = [((place + 0.5) * width, count / len(found)) for place, count in counts.items()]
        return Mark("bars", colour, heights, label, width)

    return Chart(
        "Margins",
        "Below 0, the model prefers the rejected reply.",
        bars("blue", "likely right", -1),
        bars("orange", "suspect", 0.5),
        across="scaled margin",
        shares="y",
        rule=0,
    )


def contrast(sample: Line) -> list[tuple[str, str, float | None]]:
    """A sample's two replies to show side by side, each with its title and score."""
    scored = list(zip(sample["replies"], sample["scores"], strict=True))
    if sample["kind"] == "eval":
        return [("Trained model", *scored[0]), ("Starting model", *scored[1])]
    scored.sort(key=lambda reply: reply[1] if measured(reply[1]) else -math.inf)
    return [("Best sample", *scored[-1]), ("Worst sample", *scored[0])]


def curve(found: Points, colour: Colour = "blue", label: str = "") -> list[Mark]:
    """Single updates are noisy, so a line joins the means of neighbours, over their range."""
    groups = grouped(found, MOST_POINTS)
    line = means(found, MOST_POINTS)
    lows, highs = (
        [(x, end(y for _, y in group)) for (x, _), group in zip(line, groups, strict=True)]
        for end in (min, max)
    )
    return [band(lows, highs, colour), joined(line, colour, label)]


def joined(found: Points, colour: Colour = "blue", label: str = "") -> Mark:
    return Mark("dots" if len(found) <= MOST_DOTS else "line", colour, few(found), label)


def band(lows: Points, highs: Points, colour: Colour) -> Mark:
    return Mark("band", colour, [*few(lows), *reversed(few(highs))])


def few(found: Points) -> Points:
    return thinned(found, 4 * MOST_POINTS)[0]


def means(found: Points, most: int) -> Points:
    return [(fmean(x for x, _ in g), fmean(y for _, y in g)) for g in grouped(found, most)]


def grouped(found: Points, most: int) -> list[Points]:
    count = min(most, len(found))
    return [found[len(found) * i // count : len(found) * (i + 1) // count] for i in range(count)]
