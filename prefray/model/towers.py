"""Tell a multimodal model's language model from its towers, which text pairs do not train."""

from collections.abc import Callable, Iterable

from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES


def is_multimodal(model: PreTrainedModel) -> bool:
    config = model.config
    return config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and bool(config.sub_configs)


def language_decoder(model: PreTrainedModel) -> nn.Module:
    """The part that turns tokens into final hidden states."""
    if not is_multimodal(model):
        return getattr(model.base_model, "decoder", model.base_model)
    return around_embeddings(model)[-1]


def output_head(model: PreTrainedModel) -> nn.Module | None:
    """Some multimodal classes leave it to a model within them to name it."""
    return next(filter(None, (m.get_output_embeddings() for m in around_embeddings(model))), None)


def around_embeddings(model: PreTrainedModel) -> list[PreTrainedModel]:
    """The models that hold the token embeddings, from the outermost to the innermost."""
    embeddings = without_speech(model).get_input_embeddings()
    models = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    return [part for part in models if embeddings in part.modules()]


def without_speech(model: PreTrainedModel) -> PreTrainedModel:
    """A model that also speaks has no forward of its own. Its `thinker` writes the text."""
    return getattr(model, "thinker", model)


def towers(model: PreTrainedModel) -> list[str]:
    """The paths of the encoders of other media, and of whatever joins them to the decoder."""
    if not is_multimodal(model):
        return []
    decoder, head = language_decoder(model), output_head(model)
    found: list[str] = []
    for path, part in model.named_modules():
        if path and is_within(path, found):
            continue
        inner = set(part.modules())
        if decoder in inner and part is not decoder:
            own = (*part.named_parameters(path, False), *part.named_buffers(path, False))
            found += [name for name, _ in own]
        elif decoder not in inner and head not in inner:
            in_use = part in decoder.modules() or (head is not None and part in head.modules())
            if isinstance(part, PreTrainedModel) or not in_use:
                found.append(path)
    return found


def freeze_towers(model: PreTrainedModel) -> None:
    paths = towers(model)
    for name, weight in model.named_parameters():
        if is_within(name, paths):
            weight.requires_grad_(False)


def without_encoders(model: PreTrainedModel) -> PreTrainedModel:
    """Remove the encoders, and freeze the small parts around them, which some models always run."""
    model = without_speech(model)
    paths, removed = towers(model), list[str]()
    for path, part in list(model.named_modules()):
        if isinstance(part, PreTrainedModel) and is_within(path, paths):
            if not is_within(path, removed):
                model.set_submodule(path, nn.Module())
            removed.append(path)
    freeze_towers(model)
    return model


def renaming(model: PreTrainedModel, other: PreTrainedModel) -> Callable[[str], str]:
    """From one class's names of a language model's weights to another's."""

    def paths(of: PreTrainedModel) -> list[str]:
        return [path_of(of, part) for part in (output_head(of), language_decoder(of))]

    moves = [] if type(model) is type(other) else list(zip(paths(model), paths(other), strict=True))

    def renamed(name: str) -> str:
        return next((new + name[len(old) :] for old, new in moves if is_within(name, [old])), name)

    return renamed


def path_of(model: nn.Module, part: nn.Module | None) -> str:
    return next(path for path, module in model.named_modules() if module is part)


def is_within(name: str, paths: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)
