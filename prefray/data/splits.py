"""Tell by their names which of a folder's files are for training, and which are held out."""

import re

from prefray.errors import PrefrayError

SPLITS = {"train": ("train",), "eval": ("test", "validation", "valid", "val", "eval", "dev")}
HELD_OUT = "|".join([*SPLITS["eval"], "testing", "validate", "evaluation", "h[eo]ld[-_ ]?out"])
SPLIT_WORD = re.compile(
    rf"(?<![a-z])(?<!(?<![a-z])ab[-_ ])(?:(train(?:ing)?)|{HELD_OUT})(?:s|set|data)?(?![a-z])"
)
"""An A/B test is a source of preferences, and no split."""
CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def purpose_of(name: str) -> str | None:
    """The last split in a path decides, so `train_v2/test.jsonl` is held out."""
    found = SPLIT_WORD.findall(CAMEL_CASE.sub("_", name).lower())
    return None if not found else "train" if found[-1] else "eval"


def is_held_out(name: str) -> bool:
    return purpose_of(name) == "eval"


def of_split(names: list[str], split: str | None, purpose: str) -> list[str]:
    """A folder that holds several splits gives only one, so that none leaks into another."""
    if split:
        word = re.compile(f"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
        if not (names := list(filter(word.search, names))):
            raise PrefrayError(f"no file in the folder has {split} in its name")
        if purpose == "eval" or is_held_out(split):
            return sorted(names)
    held_out = sorted(filter(is_held_out, names))
    if purpose == "eval":
        return held_out if held_out and "train" in map(purpose_of, names) else sorted(names)
    if len(held_out) == len(names):
        raise PrefrayError(
            f"its files are held out by their names, such as {held_out[0]};"
            " to train on one, name the file itself"
        )
    return sorted(set(names) - set(held_out))
