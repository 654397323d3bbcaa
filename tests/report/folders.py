"""Run folders written without training, and a reader of the page that they give."""

import json
from collections import Counter
from html.parser import HTMLParser

from prefray.report.page import write_report
from tests.helpers import write_jsonl

ONLINE = {"online": {"judge": {"path": "rewards.py:score"}}}


def rate(epsilon, reach=0.02):
    return {"epsilon": epsilon, "low": max(0, epsilon - reach), "high": epsilon + reach}


def noise(favours=None, **changes):
    length = {"toward_longer": rate(0.3), "toward_shorter": rate(0.1), "favours": favours}
    length["determined"] = True
    found = {"determined": True, "pairs": 900, "posterior": [1 / 49] * 49, "annotators": None}
    return rate(0.2) | found | {"length": length} | changes


def summary(**changes):
    data = {"pairs": 1000, "unit": "pairs", "chosen_longer": 0.61, "skipped": {}}
    return {"data": data, "eval": None, "noise": noise()} | changes


def updates(count=20, **metrics):
    """A metric is a value or a function of the step, with `__` for the slash in its name."""
    metrics = {"loss": 0.5, "rewards__chosen": 0.1, "rewards__accuracies": 0.7} | metrics
    return [
        {"step": step, "time": float(step)}
        | {k.replace("__", "/"): v(step) if callable(v) else v for k, v in metrics.items()}
        for step in range(1, count + 1)
    ]


def suspect(row=0, score=0.9, **changes):
    texts = {"prompt": f"prompt {row}", "chosen": "rude", "rejected": "kind"}
    return {"row": row, "score": score, "margin": 1 - 2 * score, "label": 1.0, **texts} | changes


def make_run(folder, config=(), summary=None, command="train", **journals):
    folder.mkdir(exist_ok=True)
    settings = {"output": "run", "model": {"name": "tiny"}} | dict(config)
    record = {"format": 1, "contents": {"the command": command}, "config": settings}
    (folder / "run.json").write_text(json.dumps(record))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
    for name, rows in journals.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.tags, self.attributes = html, "", Counter(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data

    @property
    def charts(self):
        labels = (value for name, value in self.attributes if name == "aria-label")
        return {label.split(", by ")[0] for label in labels if ", by " in label}


def page_of(folder):
    return Page(write_report(str(folder)).read_bytes().decode())
