"""Find the models that a config names, and check that they suit each other."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from prefray.config import Config
from prefray.errors import PrefrayError, explained
from prefray.model.source import ModelSource, locate
from prefray.storage import Folder, fetched, folder_at


@dataclass(frozen=True)
class Models:
    """A run's policy and reference, and what they allow its data to be."""

    policy: ModelSource
    reference: ModelSource | None
    tokenizer: PreTrainedTokenizerBase
    max_length: int
    limit_length: bool
    """Whether their positions, and not `data.max_length`, decide `max_length`."""
    vocabulary_size: int


def locate_models(config: Config, with_weights: bool = True) -> Models:
    policy = locate_policy(config, with_weights)
    reference = locate_reference(config, policy, with_weights)
    both = {policy, reference or policy}
    size = min(model.config().get_text_config().vocab_size for model in both)
    tokenizer = policy_tokenizer(config, policy)
    refuse_other_vocabulary(reference or policy, policy)
    max_length = length_limit(config, both)
    return Models(policy, reference, tokenizer, max_length, max_length in positions(both), size)


def locate_policy(config: Config, with_weights: bool = True) -> ModelSource:
    model, lora = config.model, config.model.lora
    policy = locate(model.name, model.revision, model.trust_remote_code, with_weights)
    if policy.adapter and lora and (lora.rank or lora.alpha or lora.targets):
        raise PrefrayError(
            f"{model.name} is an adapter, which keeps its own rank, alpha and targets;"
            " remove them from model.lora"
        )
    return replace(policy, as_reward=config.is_reward, quantize=model.quantize)


def locate_reference(
    config: Config, policy: ModelSource, with_weights: bool = True
) -> ModelSource | None:
    if name := config.reference.name:
        trusted = config.model.trust_remote_code
        found = locate(name, config.reference.revision, trusted, with_weights)
        return replace(found, quantize=config.model.quantize)
    return policy if config.uses_reference else None


def policy_tokenizer(config: Config, policy: ModelSource) -> PreTrainedTokenizerBase:
    """The policy's own, with `model.chat_template` in place of its template."""
    tokenizer = policy.tokenizer()
    if config.is_reward and not tokenizer.pad_token:
        tokenizer.pad_token = tokenizer.eos_token
    if name := config.model.chat_template:
        with explained(f"cannot use {name} as model.chat_template", Exception):
            tokenizer.chat_template = chat_template(name, config.model.trust_remote_code)
            refuse_broken_template(tokenizer)
    return tokenizer


def chat_template(name: str, trusted: bool) -> str | dict[str, str]:
    path = Path(name).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".json"):
        found = path.read_text(encoding="utf-8-sig")
        found = json.loads(found).get("chat_template") if path.suffix == ".json" else found
    else:
        place = str(path) if path.is_dir() else name
        found = AutoTokenizer.from_pretrained(place, trust_remote_code=trusted).chat_template
    if not (isinstance(found, str | dict) and "messages" in str(found)):
        raise PrefrayError("it holds no chat template")
    return found


def refuse_broken_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Any other fault may depend on the row, and is counted with the rows."""
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise PrefrayError(f"line {error.lineno}: {error.message}") from None
    except Exception:
        return


def refuse_other_vocabulary(model: ModelSource, policy: ModelSource) -> None:
    if model != policy and model.tokenizer().get_vocab() != policy.tokenizer().get_vocab():
        raise PrefrayError(f"{model.name} has another vocabulary than the policy, {policy.name}")


def length_limit(config: Config, models: Iterable[ModelSource]) -> int:
    return min([config.data.max_length, *positions(models)])


def positions(models: Iterable[ModelSource]) -> list[int]:
    """The limits of those models that have one."""
    shapes = (model.config().get_text_config() for model in models)
    limits = (getattr(shape, "max_position_embeddings", None) or 0 for shape in shapes)
    return [limit for limit in limits if limit > 0]


@contextmanager
def saved_model(
    config: Config, place: str | PathLike[str] | Folder | None
) -> Iterator[ModelSource]:
    """A hub id, a folder or a URL. None is the run's own model."""
    trusted, name = config.model.trust_remote_code, str(place or "")

    def located(name: str) -> ModelSource:
        found = locate(name, trusted=trusted)  # A merged model has its base dequantised in it.
        quantize = config.model.quantize if found.adapter else None
        return replace(found, as_reward=config.is_reward, quantize=quantize)

    if name and "://" not in name:
        yield located(name)
        return
    folder = folder_at(name) if name else folder_at(config.output) / "model"
    if not folder.exists():
        raise PrefrayError(f"there is no model at {folder}; train one, or name it with --model")
    with fetched(folder, "*") as local:
        yield located(str(local))
