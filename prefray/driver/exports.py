"""Write a model's folder whole, and tell later whether it still is."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch

from transformers import PreTrainedTokenizerBase

from prefray.driver.trainer_group import TrainerGroup
from prefray.errors import explained
from prefray.rundir.output import Output
from prefray.rundir.ownership import digest_files
from prefray.storage import Folder, files_in, move, partial_of, remove, staged, write_whole
from prefray.workers.trainer import TrainerWorker

INDEX = "model.safetensors.index.json"
WEIGHTS = ("model.safetensors", "model-[0-9]*.safetensors", "adapter_model.safetensors", INDEX)
"""A loader could take an earlier export's files of these names for the new model's."""
NEEDED = {
    "config.json": ("config.json", "adapter_config.json"),
    "model.safetensors": ("model.safetensors", "adapter_model.safetensors", INDEX),
    "tokenizer_config.json": ("tokenizer_config.json",),
    "tokenizer.json": ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "added_tokens.json"),
}
"""Every export has a file that matches one pattern of each entry."""


@contextmanager
def exported(
    trainers: TrainerGroup, tokenizer: PreTrainedTokenizerBase, folder: Folder
) -> Iterator[Folder]:
    """The complete model, in a folder beside `folder` that lasts for the block."""
    partial = partial_of(folder)
    with explained(f"cannot write the model to {folder}", Exception):
        remove(partial)
        try:
            with staged(partial) as local:
                tokenizer.save_pretrained(local)
            trainers.refuse_unseen(partial)
            trainers.store(TrainerWorker.export, partial)
            yield partial
        finally:
            remove(partial)  # After a failure, a full disk needs the room for a checkpoint.


def export_model(
    trainers: TrainerGroup, tokenizer: PreTrainedTokenizerBase, folder: Folder
) -> None:
    """To a new or empty folder."""
    with exported(trainers, tokenizer, folder) as partial:
        for name in config_last(partial):
            move(partial / name, folder / name)


def export_result(
    trainers: TrainerGroup,
    tokenizer: PreTrainedTokenizerBase,
    output: Output,
    name: str,
    card: str | None = None,
) -> Folder:
    """To a folder of the output. What the user has added there stays."""
    folder = output.folder / name
    with exported(trainers, tokenizer, folder) as partial, output.writing():
        if card:
            write_whole(partial / "README.md", card.encode())
        files = {f"{name}/{inner}": partial / inner for inner in config_last(partial)}
        old_weights = [f"{name}/{pattern}" for pattern in WEIGHTS]
        output.written.install(name, files, trainers.digest_files, old_weights)
    return folder


def config_last(folder: Folder) -> list[str]:
    """In this order, a model that is being moved does not load until it is whole."""
    return sorted(files_in(folder), key=lambda name: name in NEEDED["config.json"])


def model_damage(output: Output, model: str = "model") -> str | None:
    """Why the output's model is not the one that was exported. Its text files may be edited."""
    folder, present = output.folder / model, files_in(output.folder / model)
    listed = {
        path.removeprefix(f"{model}/"): digest
        for path, digest in output.written.listed(model).items()
    }
    needed = [name for name in listed if name != "README.md"] + [
        name
        for name, patterns in NEEDED.items()
        if not any(fnmatch(found, pattern) for found in present for pattern in patterns)
    ]
    name = INDEX
    try:
        if INDEX in present:
            needed += json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        if missing := [name for name in needed if name not in present]:
            return f"{model}/{missing[0]} is missing"
        own = (*WEIGHTS, *NEEDED, "adapter_config.json")
        for name in listed or [n for n in present if any(fnmatch(n, found) for found in own)]:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            elif name.endswith(".safetensors") and not is_whole(folder / name, listed.get(name)):
                return f"{model}/{name} is not as it was written"
    except (ValueError, KeyError):
        return f"{model}/{name} is damaged"
    return None


def is_whole(weights: Folder, digest: str | None) -> bool:
    """Format 1 has no digests, but the file's own header says how long it should be."""
    if digest:
        return digest_files([weights]) == [digest]
    size = weights.stat().st_size
    with weights.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, size)))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return size == 8 + length + max(ends, default=0)
