"""Find a model, and learn what can be known of it without loading its weights."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from prefray.data.digest import file_digest, text_digest
from prefray.errors import PrefrayError, explained

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Located:
    name: str
    """An absolute folder, or a hub id."""
    commit: str | None = None
    """For a hub id. Every role loads this one, even if the hub moves on during the run."""
    trusted: bool = False
    """Whether code that comes with the model may run."""
    adapter: "Located | None" = None
    """A LoRA adapter on top of the model."""

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.trusted}

    @property
    def folders(self) -> list[Path]:
        """What a node must see in order to load it."""
        return [Path(part.name) for part in (self, self.adapter) if part and not part.commit]

    def config(self) -> PreTrainedConfig:
        with explained(f"cannot read the configuration of {self.name}", Exception):
            config = AutoConfig.from_pretrained(self.name, **self.options)
        own_code = self.trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not own_code:
            raise PrefrayError(f"{self.name} is a {config.model_type}, not a causal language model")
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.adapter:
            with suppress(PrefrayError):  # Many adapters come without one.
                return self.adapter.tokenizer()
        with explained(f"cannot load the tokenizer of {self.name}", Exception):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self.options)
        # With no files to read, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise PrefrayError(f"{self.name} has no tokenizer files")
        return tokenizer

    @cached_property
    def digest(self) -> str:
        """Changes whenever the weights or the architecture do."""
        digests = [self.commit or "", self.adapter.digest if self.adapter else ""]
        if not self.commit:
            for path in (*described_by(Path(self.name)), *weight_files(Path(self.name))):
                with path.open("rb") as file:
                    digests.append(file_digest(file))
        return text_digest(*digests)


def locate(name: str, revision: str | None = None, trusted: bool = False) -> Located:
    """`name` is a model, or an adapter that names its base."""
    found, description = find(name, revision, trusted)
    if description.name != ADAPTER_CONFIG:
        return found
    with explained(f"cannot read {description}", OSError, ValueError, KeyError):
        settings = json.loads(description.read_text(encoding="utf-8-sig"))
        kind, base_name = settings["peft_type"], str(settings["base_model_name_or_path"])
    if kind != "LORA":
        raise PrefrayError(f"{name} is a {kind} adapter; only LoRA is supported")
    with explained(f"cannot find the base of the adapter {name}", PrefrayError):
        base, _ = find(base_name, settings.get("revision"), trusted)
    return replace(base, adapter=found)


def find(name: str, revision: str | None, trusted: bool) -> tuple[Located, Path]:
    """The place, and the file that says what is there."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise PrefrayError(f"{name} is a folder, so it has no revision")
        if not described_by(folder):
            raise PrefrayError(f"the model folder {name} has no config.json")
        if not weight_files(folder):
            raise PrefrayError(f"the model folder {name} has no weights")
        return Located(str(folder.resolve()), None, trusted), described_by(folder)[0]
    try:
        try:
            description = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision))
        except EntryNotFoundError:
            description = Path(hf_hub_download(name, "config.json", revision=revision))
    except HFValidationError:
        raise PrefrayError(f"the model folder {name} does not exist") from None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise PrefrayError(
            f"the model {name} is not a folder, and the hub did not give it: {cause}"
        ) from error
    return Located(name, description.parent.name, trusted), description


def described_by(folder: Path) -> list[Path]:
    return [folder / name for name in (ADAPTER_CONFIG, "config.json") if (folder / name).is_file()]


def weight_files(folder: Path) -> list[Path]:
    patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
