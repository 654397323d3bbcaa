"""The model card. It is meant to be published, so it holds no path, address, person or data."""

from pathlib import PurePosixPath
from typing import Any

import yaml

from prefray.config import Config
from prefray.errors.redact import redact_tree
from prefray.model.source import ModelSource
from prefray.report.describe import result_lines

SHOWN: dict[str, Any] = {
    "seed": True,
    "model": {"precision", "head", "lora"},
    "data": {"max_length", "chat_template", "eval_share"},
    "loss": True,
    "noise": True,
    "train": True,
    "online": {
        **dict.fromkeys(["samples", "pairs", "max_new_tokens", "temperature", "top_p"], True),
        **dict.fromkeys(["max_staleness", "unfinished_penalty", "offline_share"], True),
        "refresh_reference": True,
        "judge": {"type"},
    },
}
TAGS = {name: name for name in ("sft", "kto", "orpo")}
NOISE = (
    "Unexplained noise is flipped labels, plus whatever the model cannot see. A bias that all"
    " labels share is learned, and does not show in it.\n\n"
)


def model_card(config: Config, policy: ModelSource, summary: dict[str, Any]) -> str:
    is_adapter = (policy.adapter or config.model.lora) and not (
        config.is_reward or (config.model.lora and config.model.lora.merge)
    )
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if config.is_reward else "text-generation",
        "tags": [
            "prefray",
            "reward-model" if config.is_reward else TAGS.get(config.loss.type, "dpo"),
        ],
    } | ({"base_model": policy.name} if policy.commit else {})
    start = policy.adapter or policy
    settings = config.model_dump(mode="json", include=SHOWN, exclude_none=True)
    settings["model"]["name"] = start.name if start.commit else PurePosixPath(start.name).name
    settings["model"]["precision"] = summary["setup"]["precision"]
    anonymous = summary | {"noise": summary["noise"] and summary["noise"] | {"annotators": None}}
    findings = "\n".join(f"- {line}." for line in result_lines(anonymous))
    unit = config.loss.unit.replace("pairs", "preference pairs")
    return redact_tree(
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# Model card\n\n"
        f"Trained with prefray on {summary['pairs']:,} {unit}, in {summary['steps']:,}"
        f" updates.\n\n## Findings\n\n{findings}\n\n"
        f"{NOISE * bool(summary['noise'])}## Settings\n\n"
        f"```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```\n"
    )
