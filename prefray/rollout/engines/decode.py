"""Step a batch of sequences through a transformers model, a token at a time."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from prefray.data.groups import Ids
from prefray.rollout.engines.tune import WIDE

SPARE_COLUMNS = 32


class Decoding(ABC):
    """Starts from prompts that are sorted with the longest first."""

    logits: Tensor
    """For the next token of each row."""

    @abstractmethod
    def keep(self, rows: Tensor) -> None:
        """Go on with these rows. One that is named twice becomes two."""

    @abstractmethod
    def feed(self, tokens: Tensor, running: Tensor) -> None:
        """Add a token to each row. What a row gives once it is not `running` is of no account."""


class Cached(Decoding):
    """Prompts are padded on the left and read `stride` columns at a time.

    A row joins only when its first token comes up, so short prompts do not pay for long ones.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Ids], stride: int) -> None:
        self.model, self.cache = model, DynamicCache(config=model.config)
        wide = model.config._attn_implementation == WIDE
        self.cache.layers = [
            PreallocatedLayer(wide) if type(layer) is DynamicLayer else layer
            for layer in self.cache.layers
        ]
        # transformers renamed the argument within the supported versions.
        takes = inspect.signature(model.forward).parameters
        self.cache_name = "cache" if "cache" in takes else "past_key_values"
        rows = [torch.tensor(prompt, dtype=torch.long) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        # Without any padding transformers drops the mask, and takes a far slower CPU kernel.
        tokens = pad(tokens, (1, 0), value=-1).to(model.device)
        self.mask = (tokens >= 0).long()
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        joined = 0
        for end in range(tokens.shape[1], 1, -stride)[::-1]:
            count = int(self.mask[:, end - 1].sum())
            if 0 < joined < count:  # The newcomers' past is a copy, which their mask hides.
                self.cache.reorder_cache(torch.arange(count, device=model.device) % joined)
            columns = slice(end - stride if joined else 0, end)
            self.forward(
                tokens[:count, columns].clamp(min=0),
                positions[:count, columns],
                self.mask[:count, :end],
            )
            joined = count
        self.positions = positions[:, -1:]

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.logits, self.mask = self.logits[rows], self.mask[rows]
        self.positions = self.positions[rows]

    def feed(self, tokens: Tensor, running: Tensor) -> None:
        self.mask = pad(self.mask, (0, 1), value=1)
        self.positions = self.positions + running[:, None]  # A model's positions may run out.
        self.forward(tokens[:, None], self.positions, self.mask)

    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> None:
        self.logits = self.model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=mask,
            use_cache=True,
            logits_to_keep=1,
            **{self.cache_name: self.cache},
        ).logits[:, -1]


class Uncached(Decoding):
    """Reads each whole sequence again for every token. Slow, and right for any model."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Ids]) -> None:
        self.model = model
        self.rows = [torch.tensor(ids, dtype=torch.long, device=model.device) for ids in prompts]
        self.logits = torch.stack([self.forward(row) for row in self.rows])

    def keep(self, rows: Tensor) -> None:
        self.logits, self.rows = self.logits[rows], [self.rows[row] for row in rows.tolist()]

    def feed(self, tokens: Tensor, running: Tensor) -> None:
        for index in running.nonzero()[:, 0].tolist():
            self.rows[index] = torch.cat([self.rows[index], tokens[index, None]])
            self.logits[index] = self.forward(self.rows[index])

    def forward(self, row: Tensor) -> Tensor:
        return self.model(input_ids=row[None], use_cache=False).logits[0, -1]


class PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps columns to spare, where transformers copies all the keys and values for each token."""

    keys: Tensor
    values: Tensor

    def __init__(self, wide: bool) -> None:
        """`wide` keeps them in fp32."""
        super().__init__()
        self.wide = wide
        self.stores: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self.stores:
            self.lazy_initialization(keys, values)
            self.stores = [(x.float() if self.wide else x)[:, :, :0] for x in (keys, values)]
        if (lacking := end - self.stores[0].shape[2]) > 0:
            self.stores = [pad(store, (0, 0, 0, lacking + SPARE_COLUMNS)) for store in self.stores]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[:, :, start:end] = new
        return self.upto(end)

    def reorder_cache(self, rows: Tensor) -> None:
        if self.stores:
            self.stores = [store.index_select(0, rows) for store in self.stores]
            self.upto(self.get_seq_length())

    def upto(self, end: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (store[:, :, :end] for store in self.stores)
        return self.keys, self.values
