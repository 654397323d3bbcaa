"""The model card. It is meant to be published, so it holds no path, address, person or row."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import yaml

from prefray.config import Config
from prefray.data.sources import is_hub_id
from prefray.errors.redact import redact_tree
from prefray.model.source import ModelSource
from prefray.report.describe import result_lines

SHOWN: dict[str, Any] = {
    "seed": True,
    "model": {"precision", "head", "quantize"},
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


def model_card(
    config: Config,
    policy: ModelSource,
    summary: dict[str, Any],
    is_adapter: bool,
    step: int,
    dtype: str = "fp32",
) -> str:
    """Of the weights after `step`. An unfinished run's `summary` has only a `setup`."""
    start, setup = policy.adapter or policy, summary["setup"]
    names = [data_name(source.path) for source in config.data.train]
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if config.is_reward else "text-generation",
        "tags": [
            "prefray",
            "reward-model" if config.is_reward else TAGS.get(config.loss.type, "dpo"),
        ],
        "base_model": policy.name if policy.commit else None,
        "datasets": [name for name in names if "/" in name],
    }
    settings = config.model_dump(mode="json", include=SHOWN, exclude_none=True)
    settings["model"]["name"] = start.name if start.commit else PurePosixPath(start.name).name
    settings["model"]["precision"] = setup.get("precision", config.model.precision)
    if adapter := setup.get("lora"):
        settings["model"]["lora"] = adapter
    findings = ""
    if "steps" in summary:
        anonymous = summary | {
            "noise": summary["noise"] and summary["noise"] | {"annotators": None}
        }
        lines = "\n".join(f"- {line}." for line in result_lines(anonymous))
        unit = config.loss.unit.replace("pairs", "preference pairs")
        findings = (
            f"## Findings\n\nThe whole run trained on {summary['pairs']:,} {unit}, in"
            f" {summary['steps']:,} updates.\n\n{lines}\n\n{NOISE * bool(summary['noise'])}"
        )
    data = ", ".join(map(quoted, names)) or "rows given from Python"
    return redact_tree(
        f"---\n{yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False)}---\n\n"
        f"# Model card\n\nThis is {quoted(settings['model']['name'])}, trained with prefray on"
        f" {data}. The {'adapter' if is_adapter else 'model'} is that of update {step:,},"
        f" in {dtype}.\n\n"
        f"{findings}## Settings\n\n```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```\n"
    )


def data_name(path: str) -> str:
    """A hub id whole, and of any other place only the last part."""
    if is_hub_id(path) and not Path(path).exists():
        return path
    return PurePosixPath(urlsplit(path).path if "://" in path else path).name


def quoted(name: str) -> str:
    """Markdown reads nothing inside backticks."""
    return f"`{re.sub(r'[`\n\r]', ' ', name)}`"
