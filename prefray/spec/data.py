"""Read a run's data as pairs or as prompts, and divide it into training and held-out parts."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefray.config import DataConfig
from prefray.data.account import account, refuse_too_many_skipped
from prefray.data.corrections import corrected
from prefray.data.pairset import PairSet
from prefray.data.prepare import Input, Preparer, split_by_prompt
from prefray.data.prompts import PromptPreparer
from prefray.data.recognise import PROMPTS_ALONE
from prefray.errors import PrefrayError
from prefray.losses import Unit
from prefray.spec.models import Models

type Purpose = Literal["train", "eval"]


class Splits(NamedTuple):
    """The data to train on, the data to evaluate on, and the account of both."""

    train: PairSet
    held_out: PairSet | None
    report: dict[str, Any]


class DataReader:
    """Reads the sources of the `data` section, or rows from Python in their place.

    Given `reply_tokens`, a method reads prompts that leave room for so long a reply. Given None,
    it reads the loss's `unit`.
    """

    def __init__(
        self,
        config: DataConfig,
        models: Models,
        cache_dir: str | None,
        unit: Unit,
        train_data: Any = None,
        eval_data: Any = None,
    ) -> None:
        self.config, self.models, self.cache = config, models, cache_folder(cache_dir)
        self.unit = unit
        given = {"train": train_data, "eval": eval_data}
        self.rows = {
            k: list(rows) if isinstance(rows, Iterator) else rows for k, rows in given.items()
        }
        self.has_eval = bool(config.eval) or eval_data is not None

    def preparer(self, reply_tokens: int | None) -> Preparer:
        common = (self.config, self.models.tokenizer, self.models.max_length, self.cache)
        return (
            PromptPreparer(*common, reply_tokens) if reply_tokens else Preparer(*common, self.unit)
        )

    def read(self, purpose: Purpose, reply_tokens: int | None) -> Input:
        sources = getattr(self.config, purpose)
        read = self.preparer(reply_tokens).read(sources, purpose, self.rows[purpose])
        if purpose == "train" and self.config.corrections and not reply_tokens:
            pairs, counts = corrected(read.pairs, self.config.corrections)
            return Input(pairs, read.files, counts)
        return read

    def checked(self, read: Input) -> tuple[PairSet, dict[str, Any]]:
        """The usable pairs and their account, unless too much is lost or an id is too large."""
        report, size = account(read, self.models.tokenizer), self.models.vocabulary_size
        refuse_too_many_skipped(report, self.config.max_skipped, self.models.limit_length)
        if (largest := read.pairs.table.largest_id()) >= size:
            raise PrefrayError(
                f"the data has the token id {largest}, and the model has only {size} embeddings;"
                " use the model's own tokenizer, or resize its embeddings and save it"
            )
        if {0, -1} <= set(np.unique(read.pairs.column("label"))):
            raise PrefrayError(
                "the thumbs have both -1 and 0, so 0 could mean down or neither. Say which with"
                " data.columns.votes={0: 0} or data.columns.votes={0: 0.5}"
            )
        return read.pairs, report

    def splits(
        self, seed: int, reply_tokens: int | None, default: Callable[[PairSet], float | None]
    ) -> Splits:
        """`default` gives the share of the pairs to hold out, if the config leaves it open."""
        train, report = self.checked(self.read("train", reply_tokens))
        held_out, report["eval"], share = None, None, self.config.eval_share
        if self.has_eval:
            share = None
            held_out, report["eval"] = self.checked(self.read("eval", reply_tokens))
        elif share := default(train) if share == "auto" else share:
            train, held_out = split_by_prompt(train, share, seed)
            if not held_out:
                raise PrefrayError("data.eval_share needs two prompts or more, and there is one")
        report |= {
            "eval_share": share,
            "max_length": self.models.max_length,
            "train_pairs": len(train),
            "eval_pairs": len(held_out or []),
            "eval_overlap": int(among(held_out, train).sum()) if held_out else 0,
        }
        if self.unit == "thumbs":
            report["thumbs_up"] = share_of_thumbs_up(train)
        return Splits(train, held_out, report)

    def again(self, held_out: PairSet, reply_tokens: int | None) -> PairSet:
        """The same held-out prompts, read in the other way."""
        found = self.read("eval" if self.has_eval else "train", reply_tokens).pairs
        return found.where(among(found, held_out))

    def pairs_of(self, held_out: PairSet) -> PairSet | None:
        """The pairs of held-out prompts, where their rows have replies."""
        has_replies = not all(form.startswith(PROMPTS_ALONE) for form in held_out.column("form"))
        return (self.again(held_out, None) or None) if has_replies else None


def share_of_thumbs_up(thumbs: PairSet) -> float:
    return float(np.average(thumbs.column("label") > 0.5, weights=thumbs.column("weight")))


def among(pairs: PairSet, others: PairSet) -> NDArray[np.bool_]:
    """Which of the pairs have a prompt that the others have."""
    return np.isin(pairs.column("prompt_key"), others.column("prompt_key"))


def cache_folder(cache_dir: str | None) -> Path | None:
    return Path(cache_dir).expanduser() if cache_dir else None
