"""Find the models that a config names, and check that they suit each other."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike

from prefray.config import Config
from prefray.errors import PrefrayError
from prefray.model.locate import Located, locate
from prefray.storage import Folder, fetched, folder_at


def locate_policy(config: Config) -> Located:
    model, lora = config.model, config.model.lora
    policy = locate(model.name, model.revision, model.trust_remote_code)
    if policy.adapter and lora and (lora.rank or lora.alpha or lora.targets):
        raise PrefrayError(
            f"{model.name} is an adapter, which keeps its own rank, alpha and targets;"
            " remove them from model.lora"
        )
    return policy


def locate_reference(config: Config, policy: Located) -> Located | None:
    if config.reference.name:
        return locate(
            config.reference.name, config.reference.revision, config.model.trust_remote_code
        )
    return policy if config.uses_reference else None


def refuse_other_vocabulary(model: Located, policy: Located) -> None:
    if model != policy and model.tokenizer().get_vocab() != policy.tokenizer().get_vocab():
        raise PrefrayError(f"{model.name} has another vocabulary than the policy, {policy.name}")


def length_limit(config: Config, models: Iterable[Located]) -> int:
    return min([config.data.max_length, *positions(models)])


def positions(models: Iterable[Located]) -> list[int]:
    """The limits of those models that have one."""
    shapes = (model.config().get_text_config() for model in models)
    limits = (getattr(shape, "max_position_embeddings", None) or 0 for shape in shapes)
    return [limit for limit in limits if limit > 0]


@contextmanager
def saved_model(config: Config, place: str | PathLike[str] | Folder | None) -> Iterator[Located]:
    """A hub id, a folder or a URL. None is the run's own model."""
    trusted, name = config.model.trust_remote_code, str(place or "")
    if name and "://" not in name:
        yield locate(name, trusted=trusted)
        return
    folder = folder_at(name) if name else folder_at(config.output) / "model"
    if not folder.exists():
        raise PrefrayError(f"there is no model at {folder}; train one, or name it with --model")
    with fetched(folder, "*") as local:
        yield locate(str(local), trusted=trusted)
