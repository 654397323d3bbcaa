"""The lines of samples.jsonl and pairs.jsonl."""

from typing import Any

from prefray.data.messages import make_message
from prefray.rollout.pairing import Choice
from prefray.rollout.verdict import Case, Verdict


def sample_record(case: Case, verdict: Verdict) -> dict[str, Any]:
    return {
        "row": case.prompt.row,
        "prompt": case.prompt.text,
        "replies": case.replies,
        "scores": verdict.strengths().tolist(),
    }


def pair_record(case: Case, choice: Choice) -> dict[str, Any]:
    """A row that offline training reads as this pair."""
    prompt, sides = case.prompt, {"chosen": choice.chosen, "rejected": choice.rejected}
    record: dict[str, Any] = {"prompt": prompt.messages if prompt.chat else prompt.text}
    for side, index in sides.items():
        reply = case.replies[index]
        record[side] = [make_message("assistant", reply)] if prompt.chat else reply
    if prompt.template_options:
        record["chat_template_kwargs"] = prompt.template_options
    return record | {"soft_label": choice.label, "row": prompt.row}
