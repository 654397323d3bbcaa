"""Find a model, and learn what can be known of it without loading its weights."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES as MULTIMODAL,
)

from prefray.data.digest import file_digest, text_digest
from prefray.errors import PrefrayError, explained
from prefray.model.reward import reward_class, with_reward_head
from prefray.model.towers import without_speech

ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
DEQUANTISED = ("fp8", "mxfp4")
"""The kinds of quantised weights that transformers can turn back as it loads them."""

type Shapes = Mapping[str, tuple[int, ...]]
type Stamps = list[tuple[str, int, int, int]]


@dataclass(frozen=True)
class ModelSource:
    """Where a model and any adapter are, in a form that every role can load."""

    name: str
    """An absolute folder, or a hub id."""
    commit: str | None = None
    """For a hub id. Every role loads this one, even if the hub moves on during the run."""
    trusted: bool = False
    """Whether code that comes with the model may run."""
    adapter: "ModelSource | None" = None
    """A LoRA adapter on top of the model."""
    as_reward: bool = False
    """Whether it is loaded with a reward head, which is new unless the files have one."""
    quantize: str | None = None
    """How the frozen matrices of its layers are quantised once they are loaded."""

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.trusted}

    @property
    def folders(self) -> list[Path]:
        """What a node must see in order to load it."""
        return [Path(part.name) for part in (self, self.adapter) if part and not part.commit]

    @cached_property
    def stored_config(self) -> PreTrainedConfig:
        with explained(f"cannot read the configuration of {self.name}", Exception):
            config = AutoConfig.from_pretrained(self.name, **self.options)
        return with_reward_head(config, self.tokenizer()) if self.as_reward else config

    def config(self) -> PreTrainedConfig:
        """With the size of the adapter's vocabulary. A model that cannot be trained is refused."""
        config, kind = copy.deepcopy(self.stored_config), self.trained_class
        if self.adapter and self.adapter_has_base_weights:
            with torch.device("meta"):
                model = kind.from_config(copy.deepcopy(config), trust_remote_code=self.trusted)
            if rows := embedding_rows(without_speech(model), self.adapter.shapes):
                config.get_text_config().vocab_size = rows
        return config

    @property
    def is_multimodal(self) -> bool:
        """Whether the files hold more than a language model."""
        config = self.stored_config
        if self.has_own_code or not (config.model_type in MULTIMODAL and config.sub_configs):
            return False
        causal, whole = CAUSAL.get(config.model_type), MULTIMODAL[config.model_type]
        return causal == whole or causal not in (config.architectures or [])

    @property
    def has_own_code(self) -> bool:
        return self.trusted and "AutoModelForCausalLM" in getattr(
            self.stored_config, "auto_map", {}
        )

    @property
    def whole_class(self) -> Any:
        """The auto class that loads all that the files hold."""
        return AutoModelForMultimodalLM if self.is_multimodal else AutoModelForCausalLM

    @property
    def trained_class(self) -> Any:
        """The causal class where there is one, unless the adapter was made for the whole model."""
        config = self.stored_config
        if (method := self.quantisation) and method not in DEQUANTISED:
            raise PrefrayError(
                f"the weights of {self.name} are quantised with {method}, and cannot be trained;"
                " use the model that they were made from"
            )
        if self.as_reward:
            return reward_class(self.name, config, bool(self.adapter) or self.is_multimodal)
        if self.has_own_code:
            return AutoModelForCausalLM
        if config.model_type in CAUSAL:
            names = self.adapter.shapes if self.adapter else ["model.layers."]
            text_only = any(re.match(r"model\.(layers|embed_tokens)\.", name) for name in names)
            return AutoModelForCausalLM if text_only else self.whole_class
        if config.model_type not in MULTIMODAL or config.is_encoder_decoder:
            raise PrefrayError(f"{self.name} is a {config.model_type}, not a causal language model")
        return AutoModelForMultimodalLM

    @property
    def quantisation(self) -> str | None:
        for config in (self.stored_config, self.stored_config.get_text_config()):
            if settings := getattr(config, "quantization_config", None):
                return str(settings.get("quant_method", "bitsandbytes"))
        return None

    @property
    def resizes(self) -> bool:
        """Whether the adapter changes the size of the vocabulary."""
        before, now = self.stored_config.get_text_config(), self.config().get_text_config()
        return bool(self.adapter and before.vocab_size != now.vocab_size)

    @property
    def adapter_has_base_weights(self) -> bool:
        return bool(self.adapter and any(".lora_" not in name for name in self.adapter.shapes))

    def adapter_weights(self) -> dict[str, torch.Tensor]:
        """Of a place that holds an adapter, by their names in the model. They stay in the file."""
        import peft  # Slow to import, and most runs do not need it.

        with explained(f"cannot load the weights of {self.name}", Exception):
            weights = peft.load_peft_weights(self.name, "cpu", revision=self.commit)
        return {name.removeprefix(PEFT_PREFIX): weight for name, weight in weights.items()}

    @cached_property
    def shapes(self) -> Shapes:
        return {name: tuple(weight.shape) for name, weight in self.adapter_weights().items()}

    def file(self, name: str) -> Path | None:
        if not self.commit:
            return path if (path := Path(self.name, name)).is_file() else None
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        return None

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

    @property
    def digest(self) -> str:
        """Changes whenever the weights or the architecture do."""
        adapter = self.adapter.digest if self.adapter else ""
        return text_digest(
            self.commit or "", adapter, *self.first_seen[1], *filter(None, [self.quantize])
        )

    @cached_property
    def first_seen(self) -> tuple[Stamps, list[str]]:
        return self.stamps(), self.file_digests()

    def __getstate__(self) -> dict[str, Any]:
        """A role gets the driver's digests. A configuration may be of a class that it lacks."""
        state = vars(self) | {"first_seen": self.first_seen}
        return {name: value for name, value in state.items() if name != "stored_config"}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Fail unless the files had the content that `digest` stands for all through the block."""
        parts = [(part, *part.first_seen, part.stamps()) for part in (self, self.adapter) if part]
        yield
        for part, stamps, digests, before in parts:
            # Another node may have its own copy, with other times.
            if not (before == stamps or part.file_digests() == digests) or part.stamps() != before:
                raise PrefrayError(
                    f"the files of {part.name} have changed since the run first read them;"
                    " put them back, or start a new run"
                )

    def files(self) -> list[Path]:
        folder = Path(self.name)
        return [] if self.commit else [*described_by(folder), *weight_files(folder)]

    def stamps(self) -> Stamps:
        stats = ((path.name, path.stat()) for path in self.files())
        return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]

    def file_digests(self) -> list[str]:
        digests = []
        for path in self.files():
            with path.open("rb") as file:
                digests.append(file_digest(file))
        return digests


def embedding_rows(model: PreTrainedModel, shapes: Shapes) -> int | None:
    """The size of the vocabulary, if an adapter with these weights has embeddings or a head."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for path in (path for path, module in model.named_modules() if module in ends):
        for name, shape in shapes.items():
            if re.fullmatch(rf"{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight", name):
                return shape[0]
    return None


def locate(
    name: str, revision: str | None = None, trusted: bool = False, with_weights: bool = True
) -> ModelSource:
    """`name` is a model, or an adapter that names its base."""
    found, description = find(name, revision, trusted, with_weights)
    if description.name != ADAPTER_CONFIG:
        return found
    with explained(f"cannot read {description}", OSError, ValueError, KeyError):
        settings = json.loads(description.read_text(encoding="utf-8-sig"))
        kind, base_name = settings["peft_type"], str(settings["base_model_name_or_path"])
    if kind != "LORA":
        raise PrefrayError(f"{name} is a {kind} adapter; only LoRA is supported")
    with explained(f"cannot find the base of the adapter {name}", PrefrayError):
        base, _ = find(base_name, settings.get("revision"), trusted, with_weights)
    return replace(base, adapter=found)


def find(
    name: str, revision: str | None, trusted: bool, with_weights: bool
) -> tuple[ModelSource, Path]:
    """The place, and the file that says what is there."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise PrefrayError(f"{name} is a folder, so it has no revision")
        if not described_by(folder):
            raise PrefrayError(f"the model folder {name} has no config.json")
        if with_weights and not weight_files(folder):
            raise PrefrayError(f"the model folder {name} has no weights")
        return ModelSource(str(folder.resolve()), None, trusted), described_by(folder)[0]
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
    return ModelSource(name, description.parent.name, trusted), description


def described_by(folder: Path) -> list[Path]:
    return [folder / name for name in (ADAPTER_CONFIG, "config.json") if (folder / name).is_file()]


def weight_files(folder: Path) -> list[Path]:
    patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
