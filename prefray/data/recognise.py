"""From a row as a file has it to preferences: name its columns, find its form, read it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Self

from prefray.config import Columns
from prefray.data import fields, messages
from prefray.data.fields import BadRow, is_blank, is_missing, plain_name
from prefray.data.forms import FORMS, Candidate, Form, Row, openai
from prefray.data.messages import TEXT_ONLY, say
from prefray.data.preference import Preference, Text, Unusable, as_turns, preference

# Other names for prefray's columns. Where a row has several, the earlier wins.
ALIASES = {
    "prompt": ["conversations", "instruction", "question", "query", "context", "input", "messages"],
    "system": ["system_prompt"],
    "chosen": ["chosen_messages", "chosen_response", "response_chosen"],
    "rejected": ["rejected_messages", "rejected_response", "response_rejected"],
    "score_chosen": ["chosen_score", "chosen_rating"],
    "score_rejected": ["rejected_score", "rejected_rating"],
    "response_a": ["completion_a", "conversation_a", "answer_a", "output_a",
                   "response_1", "response1", "output_1"],
    "response_b": ["completion_b", "conversation_b", "answer_b", "output_b",
                   "response_2", "response2", "output_2"],
    "vote": ["winner", "preference", "choice", "preferred", "label"],
    "responses": ["replies", "completions", "generations", "answers"],
    "scores": ["ratings", "rewards"],
    "annotator": ["annotator_id", "worker_id", "rater", "rater_id", "labeler", "labeller"],
}  # fmt: skip
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
PROMPTS_ALONE = "prompts alone"
OWN_COLUMNS = {"prompt", "chosen", "rejected", "soft_label", "row"}
"""Of the pairs that prefray writes, which `data.columns` does not describe."""
REPLY_COLUMNS = {name for form in FORMS for name in form.needs} - {"input"}


class Recogniser:
    def __init__(self, columns: Columns, chat: bool) -> None:
        self.columns, self.chat = columns, chat
        mapped = columns.model_dump(exclude={"votes"}, exclude_none=True)
        self.mapped = {
            ours: [plain_name(name) for name in (theirs if isinstance(theirs, list) else [theirs])]
            for ours, theirs in mapped.items()
        }
        self.taken = set(itertools.chain(*self.mapped.values()))
        self.used = {*Columns.model_fields, *self.taken, *itertools.chain(*ALIASES.values())}
        # Columns that the user has named decide the form.
        self.forms = sorted(FORMS, key=lambda form: not self.mapped.keys() & set(form.needs))

    @cached_property
    def unmapped(self) -> Self:
        return type(self)(Columns(), self.chat)

    def is_header(self, cells: list[str]) -> bool:
        names = [plain_name(cell) for cell in cells]
        has_prompt = self.mapped.get("prompt", ["prompt"])[0] in names
        if not (has_prompt or self.find_form(self.renamed(dict.fromkeys(names)))):
            return False
        self.refuse_twins(cells)
        return True

    def find_form(self, row: Row) -> Form | None:
        """Several forms may share a table, so one whose columns are filled comes first."""
        forms = [form for form in self.forms if all(name in row for name in form.needs)]
        filled = (form for form in forms if not any(is_missing(row[name]) for name in form.needs))
        return next(filled, forms[0] if forms else None)

    def renamed(self, row: Row) -> Row:
        """The row with prefray's names for its columns."""
        result = {k: v for k, v in row.items() if k not in self.taken or k == "instruction"}
        for ours, theirs in self.mapped.items():
            if len(theirs) > 1 and all(name in row for name in theirs):
                parts = (fields.text(row[name], name) for name in theirs)
                result[ours] = "\n\n".join(part for part in parts if part)
            elif theirs[0] in row:
                result[ours] = row[theirs[0]]
        for ours, alias in aliases_among(tuple(result)):
            if is_missing(result.get(ours)) and ours not in self.mapped:
                result[ours] = result[alias]
        return result

    def read(self, raw: Mapping[str, Any]) -> tuple[str, list[Preference | Unusable]]:
        """The name of the row's form, and each preference in it or why that is unusable."""
        given = {plain_name(name): value for name, value in raw.items()}
        if len(given) < len(raw):
            self.refuse_twins(raw)
        if absent := self.taken - given.keys():
            if given.keys() >= OWN_COLUMNS:
                return self.unmapped.read(raw)
            raise BadRow(f"data.columns names {min(absent)}, but {listing(raw)}")
        row = self.renamed(given)
        for name in MEDIA:
            if not is_blank(row.get(name)) and row[name] not in ([], "[]", False):
                raise BadRow(f"it has a value in {name}, and {TEXT_ONLY}")
        form = self.find_form(row)
        if form is None:
            if "prompt" in row and not REPLY_COLUMNS & row.keys():
                return PROMPTS_ALONE, [Unusable("no replies")]
            raise BadRow(
                f"{what_is_missing(row)}: {listing(raw)}. Map other names with data.columns"
            )
        if form.read is openai:
            row["tools"] = fields.record(row["input"], "input").get("tools")
        results = [self.complete(row, candidate) for candidate in form.read(row, self.columns)]
        return form.name, results or [Unusable("fewer than two replies")]

    def refuse_twins(self, columns: Iterable[Any]) -> None:
        """Two columns of one name are ambiguous, unless they are of no use anyway."""
        names = [plain_name(name) for name in columns]
        if twins := [name for name in self.used if names.count(name) > 1]:
            raise BadRow(f"the column {min(twins)} is there twice")

    def complete(self, row: Row, candidate: Candidate) -> Preference | Unusable:
        """Add what any form may have: a system line, history, tools, a label, a weight, a name."""
        weight = fields.number(row.get("weight"), "weight")
        label = fields.number(row.get("soft_label"), "soft_label")
        if weight is not None and not 0 <= weight <= 1e30:
            raise BadRow(f"weight should be from 0 to 1e30, not {weight}")
        if label is not None and not 0 <= label <= 1:
            raise BadRow(f"soft_label should be from 0 to 1, not {label}")
        label = candidate.label if label is None else label
        if label is None or weight == 0:
            return Unusable("no vote or score" if label is None else "zero weight")
        options = {}
        if not is_blank(row.get("chat_template_kwargs")):
            options = fields.record(row["chat_template_kwargs"], "chat_template_kwargs")
        if tools := messages.tools(row.get("tools")):
            options["tools"] = tools
        # Alpaca's and Orca's rows are conversations, though their values are plain strings.
        chat = self.chat or bool(options) or "system" in row or is_alpaca(row)
        prompt = whole_prompt(row, candidate.prompt)
        is_plain = isinstance(prompt, str) and isinstance(candidate.first, str)
        if is_plain and "prompt" not in self.mapped:
            refuse_rival_prompts(row, str(prompt))
        try:
            found = preference(prompt, candidate.first, candidate.second, chat=chat)
        except Unusable as reason:
            return reason
        system = fields.text(row.get("system"), "system")
        if system.strip() and found.prompt[0]["role"] != "system":
            found = replace(found, prompt=[say("system", system), *found.prompt])
        annotator = annotator_of(row)
        if weight or options or annotator:
            found = replace(
                found, weight=weight or 1.0, template_options=options, annotator=annotator
            )
        return found.with_label(label)


@lru_cache(maxsize=256)
def aliases_among(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(ours, name) for ours, others in ALIASES.items() for name in others if name in names]


def refuse_rival_prompts(row: Row, prompt: str) -> None:
    """A second column that could be the prompt, such as a passage, must not vanish silently."""
    for name in ALIASES["prompt"]:
        other = row.get(name)
        if is_blank(other) or other is row.get("prompt") or other == []:
            continue
        if not (isinstance(other, str) and other.strip() in prompt):
            raise BadRow(
                f"the column {name} could be the prompt too, or a part of it. In"
                " data.columns.prompt, name the one to use, or list those to join"
            )


def annotator_of(row: Row) -> str | None:
    """A list names the several people behind one label, which is then no one person's."""
    value = row.get("annotator")
    if isinstance(value, list | tuple | dict):
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A table with a gap in a column of numbers turns 7 into 7.0.
    return fields.text(value, "annotator").strip() or None


def is_alpaca(row: Row) -> bool:
    return row.get("instruction") is not None and row["instruction"] is row["prompt"]


def whole_prompt(row: Row, prompt: Text | None) -> Text | None:
    """Alpaca keeps a part of the question in `input`, and earlier turns in `history`."""
    if isinstance(prompt, str) and is_alpaca(row) and not is_blank(row.get("input")):
        prompt += "\n" + fields.text(row["input"], "input")
    history = []
    for turn in fields.items(row.get("history"), "history"):
        if isinstance(turn, list | tuple) and len(turn) == 2:
            history += [
                say(role, fields.text(x, "history"))
                for role, x in zip(("user", "assistant"), turn, strict=True)
            ]
        else:
            history.append(messages.message(turn, "history"))
    return history + as_turns(prompt or [], "user") if history else prompt


def what_is_missing(row: Row) -> str:
    nearest = max(FORMS, key=lambda form: len(REPLY_COLUMNS & row.keys() & set(form.needs)))
    return f"it has no {' and no '.join(name for name in nearest.needs if name not in row)}"


def listing(names: Iterable[Any]) -> str:
    return f"its columns are {', '.join(map(str, names)):.300}"
