"""Read the master weights from a checkpoint of any back end, one by one, with no ranks."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from prefray.backends.native import reader_of
from prefray.backends.zero import TAG, import_deepspeed
from prefray.model.weights import Fetch
from prefray.storage import Folder, fetched


@contextlib.contextmanager
def saved_masters(folder: Folder) -> Iterator[Fetch]:
    if not (folder / TAG).exists():
        yield from_torch(folder)
        return
    import_deepspeed()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

    with fetched(folder, f"{TAG}/*") as local:
        with (
            contextlib.redirect_stdout(chatter := io.StringIO()),
            contextlib.redirect_stderr(chatter),
        ):
            shards = read(str(local), TAG, exclude_frozen_parameters=True, lazy_mode=True)
        yield lambda name: shards[f"model.{name}"].contiguous().detach()


def from_torch(folder: Folder) -> Fetch:
    import torch.distributed.checkpoint as dcp  # Slow to import.

    reader = reader_of(folder)
    reader.read_metadata = cache(reader.read_metadata)

    def fetch(name: str) -> Tensor:
        state = {name: torch.empty(reader.read_metadata().state_dict_metadata[name].size)}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(state, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
        return state[name]

    return fetch
