"""run.json: which run an output holds."""

import json
from typing import Any, NamedTuple

from prefray.config import Config, load_config
from prefray.config.load import migrated
from prefray.errors import PrefrayError
from prefray.storage import Folder

FORMAT = 2
"""Of run.json, and of each checkpoint's state.json."""
RECORD, SUMMARY, HELD_OUT = "run.json", "summary.json", "held_out.json"
STAGES = "stages.json"
"""In place of run.json, it marks an output whose folders are stages, and lists them."""
CONTENTS = {
    "command": "the command",
    "model": "the model's weights",
    "reference": "the reference's weights",
    "chat_template": "the chat template",
    "train": "the training data",
    "shares": "the sources' shares",
    "eval": "the evaluation data",
    "prompts": "the prompts' rows",
    "held_out_prompts": "the held-out prompts",
    "offline_pairs": "the offline pairs",
    "judge": "the judge",
    "loss": "the custom loss",
}
"""The keys under `contents`, with their words in messages. Format 1 has the words as its keys."""


class Record(NamedTuple):
    """What run.json holds, with `contents` in the newest format."""

    config: Config
    contents: dict[str, Any]
    """Digests of what the config only points to."""
    id: str | None
    format: int
    needs_change: bool
    """Whether the run stopped at a fault that its settings and data would cause again."""


def read_record(folder: Folder) -> Record:
    stored = json.loads((folder / RECORD).read_bytes())
    if not (isinstance(stored, dict) and isinstance(stored.get("format"), int)):
        raise ValueError(f"its {RECORD} is not prefray's")
    refuse_newer_format(stored, folder)
    contents = from_format_1(stored["contents"]) if stored["format"] == 1 else stored["contents"]
    config, needs_change = (
        load_config(migrated(stored["config"])),
        stored.get("needs_change", False),
    )
    return Record(config, contents, stored.get("id"), stored["format"], needs_change)


def read_stages(folder: Folder) -> list[str]:
    refuse_newer_format(stored := json.loads((folder / STAGES).read_bytes()), folder)
    return list(stored["stages"])


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has phrases, such as `audit, of 9 updates` and `12 pairs, e2abc92054c1b80e`."""
    keys = {words: key for key, words in CONTENTS.items()}
    contents = {keys.get(words, words): value for words, value in stored.items()}
    if contents.get("command", "").startswith("audit"):
        contents["command"] = "audit"
    for key in ("train", "eval"):
        if contents.get(key):
            pairs, _, digest = contents[key].split()
            contents[key] = {"pairs": int(pairs), "digest": digest}
    return contents


def refuse_newer_format(stored: dict[str, Any], folder: Folder) -> None:
    if stored["format"] > FORMAT:
        raise PrefrayError(
            f"{folder} has format {stored['format']}, and this prefray reads up to {FORMAT};"
            " upgrade prefray"
        )
