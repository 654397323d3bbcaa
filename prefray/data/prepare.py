"""From the config's sources to training and evaluation pairs."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase

from prefray.config import Columns, DataConfig, DataSource
from prefray.data.convert import write_table
from prefray.data.digest import text_digest
from prefray.data.pairset import PairSet
from prefray.data.singles import RECOGNISERS
from prefray.data.sources import RowReader, files_of, find, from_python
from prefray.data.store import stored_table
from prefray.data.table import TokenTable, flattened
from prefray.data.tokenise import Tokeniser
from prefray.errors import PrefrayError
from prefray.losses import Unit


@dataclass(frozen=True)
class Input:
    """All that was read for one purpose."""

    pairs: PairSet
    files: list[dict[str, Any]]
    """Each file's `name`, its `rows`, and the number that its `first_row` has among all."""
    corrections: dict[str, int] | None = None
    """What a sheet's verdicts did, in pairs."""


class Preparer:
    """Reads sources as tokenised pairs or single replies, through the cache."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        cache: Path | None,
        unit: Unit = "pairs",
    ) -> None:
        self.config, self.cache, self.unit = config, cache, unit
        self.tokeniser = Tokeniser(tokenizer, max_length, config.date)

    def read(self, sources: Sequence[DataSource], purpose: str, rows: Any = None) -> Input:
        """Read `rows`, which come from Python, or else the sources."""
        parts: list[tuple[int, RowReader, Columns]]
        if rows is not None:
            parts = [(0, from_python(rows, f"{purpose}_data"), self.config.columns)]
        else:
            others = self.other_files(purpose)
            parts = [
                (index, part, source.columns or self.config.columns)
                for index, source in enumerate(sources)
                for part in without(find(source, purpose), others)
            ]
        tables, files, first_row = [], [], 0
        for index, part, columns in parts:
            table = self.table(part, columns, strings_as_chat=False)
            readings = pc.count_distinct(flattened(table, "pairs")["strings_as_chat"]).as_py()
            if readings > 1:  # One file, one reading.
                table = self.table(part, columns, strings_as_chat=True)
            count = table["row"][-1].as_py() + 1 if len(table) else 0
            table = table.set_column(0, "row", pc.add(table["row"], first_row))
            tables.append(table.append_column("source", pa.repeat(index, len(table))))
            files.append({"name": part.name, "first_row": first_row, "rows": count})
            first_row += count
        tokens = TokenTable(pa.concat_tables(tables))
        return Input(PairSet(tokens, tokens.usable(), 2 if self.unit == "pairs" else 1), files)

    def other_files(self, purpose: str) -> list[RowReader]:
        """Those that belong to the other purpose, where a folder or a pattern takes in both."""
        trained: list[RowReader] = []
        for source in self.config.train:
            with suppress(PrefrayError):  # Training reports it, and `prefray eval` can do without.
                trained += files_of(source, "train")
        if purpose == "eval":
            return trained
        found = (without(files_of(source, "eval"), trained) for source in self.config.eval)
        return list(itertools.chain.from_iterable(found))

    def table(self, part: RowReader, columns: Columns, strings_as_chat: bool) -> pa.Table:
        chat = self.config.chat_template, strings_as_chat

        def key() -> str:
            return text_digest(self.unit, part.digest(), columns, chat, self.recipe)

        recogniser = RECOGNISERS[self.unit](columns, *chat)
        return stored_table(self.cache, key, partial(write_table, part, recogniser, self.tokeniser))

    @cached_property
    def recipe(self) -> str:
        """All else that decides the tokens: the tokenizer, the limit, and this package's code."""
        tokenizer = self.tokeniser.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return text_digest(
            backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
            tokenizer.chat_template,
            self.tokeniser.render.template.source,  # With the date, if the template prints it.
            tokenizer.special_tokens_map,
            self.tokeniser.lead,
            self.tokeniser.max_length,
            (tokenizers.__version__, transformers.__version__),
            [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
        )


def without(parts: list[RowReader], others: list[RowReader]) -> list[RowReader]:
    """A source that has no other files was named for both purposes, and keeps them."""
    taken = {part.place for part in others}
    return [part for part in parts if part.place not in taken] or parts


def split_by_prompt(pairs: PairSet, share: float, seed: int) -> tuple[PairSet, PairSet]:
    """Hold out whole prompts until they make up `share` of the pairs, leaving one at least."""
    _, groups, sizes = np.unique(
        pairs.column("prompt_key"), return_inverse=True, return_counts=True
    )
    order = np.random.default_rng(seed).permutation(len(sizes))
    count = np.searchsorted(np.cumsum(sizes[order]), round(share * len(pairs))) + 1
    held = np.isin(groups, order[: min(count, len(sizes) - 1)])
    return pairs.where(~held), pairs.where(held)
