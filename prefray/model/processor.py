"""Carry the files of a multimodal model's processor over to its export."""

import json
from typing import Any

from prefray.model.source import ModelSource
from prefray.storage import Folder, staged

SETTINGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
VOICES = "spk_dict.pt"
"""Qwen2.5-Omni does not load without it."""


class ProcessorFiles:
    """The settings that `AutoProcessor` reads besides the tokenizer's, and any code they name."""

    def __init__(self, source: ModelSource) -> None:
        self.settings: dict[str, dict[str, Any]] = {}
        self.copies: dict[str, bytes] = {}
        for part in filter(None, [source, source.adapter] if source.is_multimodal else []):
            for path in filter(None, map(part.file, SETTINGS)):
                self.settings[path.name] = found = json.loads(path.read_bytes())
                modules = (name.partition(".")[0] for name in found.get("auto_map", {}).values())
                for code in filter(None, (part.file(f"{module}.py") for module in modules)):
                    self.copies[code.name] = code.read_bytes()
        if source.is_multimodal and (voices := source.file(VOICES)):
            self.copies[VOICES] = voices.read_bytes()
        has_template = any("chat_template" in found for found in self.settings.values())
        self.tokenizer_template = source.tokenizer().chat_template if has_template else None

    def write(self, folder: Folder) -> None:
        """The tokenizer is there already. A template that it was given replaces the processor's."""
        saved = folder / "chat_template.jinja"
        replaced = saved.exists() and saved.read_bytes().decode() != self.tokenizer_template
        with staged(folder) as local:
            for name, found in self.settings.items():
                if kept := {k: v for k, v in found.items() if k != "chat_template" or not replaced}:
                    (local / name).write_text(json.dumps(kept, indent=2) + "\n")
            for name, content in self.copies.items():
                (local / name).write_bytes(content)
