"""From a row as a file has it to preferences: name its columns, find its form, read it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Self

from prefray.config import Columns
from prefray.data import fields, messages
from prefray.data.fields import BadRow, is_blank, is_missing, plain_name
from prefray.data.forms import (
    FORMS,
    Candidate,
    Form,
    Row,
    conversation_in,
    flagged,
    openai,
    scored,
    voted,
)
from prefray.data.messages import TEXT_ONLY, Message, make_message
from prefray.data.padding import Padded, unpadded
from prefray.data.preference import Preference, Text, Unusable, as_turns, preference

# Other names for prefray's columns. Where a row has several, the earlier wins.
type Reading = tuple[str, list[Preference | Unusable]]
"""The name of a row's form, and what the row gives."""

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
    "completion": ["response", "output", "answer", "reply", "target"],
    "thumb": ["label", "kto_tag", "thumbs", "feedback", "vote", "rating", "liked"],
    "annotator": ["annotator_id", "worker_id", "rater", "rater_id", "labeler", "labeller"],
    "id": ["uid", "uuid", "_id", "row_id", "example_id", "sample_id", "prompt_id", "question_id"],
}  # fmt: skip
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
PROMPTS_ALONE = "prompts alone"
OWN_COLUMNS = {"prompt", "chosen", "rejected", "soft_label", "row"}
"""Of the pairs that prefray writes, which `data.columns` does not describe."""
SHEET_COLUMNS = {"row", "score", "prompt", "verdict"}
REPLY_COLUMNS = {name for form in FORMS for name in form.needs} - {"input", "messages"}


class Recogniser:
    """Reads the rows of one file, whatever their form."""

    def __init__(self, columns: Columns, chat: bool, strings_as_chat: bool = False) -> None:
        self.columns, self.chat, self.strings_as_chat = columns, chat, strings_as_chat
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
        return type(self)(Columns(), self.chat, self.strings_as_chat)

    def is_header(self, cells: list[str]) -> bool:
        names = [plain_name(cell) for cell in cells]
        has_prompt = self.mapped.get("prompt", ["prompt"])[0] in names
        if not (has_prompt or self.find_form(self.renamed(dict.fromkeys(names)))):
            return False
        self.refuse_twins(cells)
        return True

    def find_form(self, row: Row) -> Form | None:
        """The form that has the row's columns. Of several, one whose cells are filled."""
        forms = [form for form in self.forms if all(name in row for name in form.needs)]
        filled = (form for form in forms if not any(is_missing(row[name]) for name in form.needs))
        return next(filled, forms[0] if forms else None)

    def renamed(self, row: Row) -> Row:
        """The row with prefray's names for its columns."""
        result = {k: v for k, v in row.items() if k not in self.taken}
        if self.mapped.get("prompt") == ["instruction"] and "instruction" in row:
            result["instruction"] = row["instruction"]  # It is still one of Alpaca's rows.
        for ours, theirs in self.mapped.items():
            if len(theirs) > 1 and ours != "prompt":
                result[ours] = [row.get(name) for name in theirs]
            elif len(theirs) > 1 and all(name in row for name in theirs):
                parts = (fields.text(row[name], name) for name in theirs)
                result[ours] = "\n\n".join(part for part in parts if part)
            elif theirs[0] in row:
                result[ours] = row[theirs[0]]
        for ours, alias in aliases_among(tuple(result)):
            if is_missing(result.get(ours)) and ours not in self.mapped:
                result[ours] = result[alias]
        return result

    def read(self, raw: Mapping[str, Any]) -> Reading:
        """The name of the row's form, and each preference in it or why that is unusable."""
        given = {plain_name(name): value for name, value in raw.items()}
        if len(given) < len(raw):
            self.refuse_twins(raw)
        if given.keys() >= SHEET_COLUMNS:
            raise BadRow(
                "this is an audit's sheet, which has only some of the pairs. Keep the original data"
                " as data.train, and give the sheet as data.corrections"
            )
        if absent := self.taken - given.keys():
            if given.keys() >= OWN_COLUMNS:
                return self.unmapped.read(raw)
            raise BadRow(f"data.columns names {min(absent)}, but {listing(raw)}")
        row, lost_nulls = self.renamed(given), False
        if isinstance(raw, Padded):
            row, lost_nulls = unpadded(row)
        for name in MEDIA:
            if not is_blank(row.get(name)) and row[name] not in ([], "[]", False):
                raise BadRow(f"it has a value in {name}, and {TEXT_ONLY}")
        form = self.find_form(row)
        if form is None:
            held, others = what_it_holds(row), REPLY_COLUMNS & row.keys()
            if "prompt" in row and not (others if held == "no replies" else others - {"vote"}):
                return PROMPTS_ALONE, [Unusable(held)]
            raise self.what_is_missing(row, raw)
        if form.read is openai:
            row["tools"] = fields.record(row["input"], "input").get("tools")
        return self.read_as(form, row, lost_nulls)

    def read_as(self, form: Form, row: Row, lost_nulls: bool) -> Reading:
        candidates = form.read(row, self.columns)
        if form.read in (voted, flagged, scored):
            candidates = (unless_contradicted(each, row) for each in candidates)
        if lost_nulls:
            remark = "null arguments dropped as padding"
            candidates = (replace(each, remarks=(*each.remarks, remark)) for each in candidates)
        results = [self.complete(row, candidate) for candidate in candidates]
        return form.name, results or [Unusable("fewer than two replies")]

    def what_is_missing(self, row: Row, given: Iterable[Any]) -> BadRow:
        """The error for a row of no form. It names what the nearest mappable form lacks."""
        forms = [form for form in FORMS if Columns.model_fields.keys() >= set(form.needs)]
        nearest = max(forms, key=lambda form: len(row.keys() & set(form.needs)))
        absent = [name for name in nearest.needs if name not in row]
        keys = " and ".join(f"data.columns.{name}" for name in absent)
        return BadRow(
            f"it has no {' and no '.join(absent)}: {listing(given)}. Map a name with {keys}"
        )

    def instead(self, found: Preference) -> list[Preference]:
        """What to try in place of a row's one example, if the chat template cannot write that."""
        return []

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
        if tools := messages.tools(row.get("tools")) or messages.tools(options.get("tools")):
            options["tools"] = tools
        # Alpaca's and Orca's rows are conversations, though their values are plain strings.
        chat = self.chat or bool(options) or "system" in row or is_alpaca(row)
        prompt = whole_prompt(row, candidate.prompt)
        is_plain = isinstance(prompt, str) and isinstance(candidate.first, str)
        chat |= is_plain and self.strings_as_chat
        if is_plain and "prompt" not in self.mapped:
            refuse_rival_prompts(row, str(prompt))
        try:
            found = preference(prompt, candidate.first, candidate.second, chat=chat)
        except Unusable as reason:
            return reason
        system = fields.text(row.get("system"), "system")
        return replace(
            found,
            prompt=with_system(found.prompt, system),
            weight=weight or 1.0,
            template_options=options,
            annotator=name_in(row, "annotator"),
            id=name_in(row, "id"),
            from_strings=is_plain,
            remarks=candidate.remarks,
        ).with_label(label)


@lru_cache(maxsize=256)
def aliases_among(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(ours, name) for ours, others in ALIASES.items() for name in others if name in names]


def unless_contradicted(candidate: Candidate, row: Row) -> Candidate:
    """`soft_label` is about the first reply, and a user may have meant it for the winner."""
    soft, vote = fields.number(row.get("soft_label"), "soft_label"), candidate.label
    if soft is not None and vote is not None and (soft - 0.5) * (vote - 0.5) < 0:
        raise BadRow(
            f"soft_label, the chance that the first reply is better, is {soft:g}, but the vote or"
            " the scores favour the other reply. Remove one of the two columns"
        )
    return candidate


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


def with_system(prompt: list[Message], system: str) -> list[Message]:
    """A system column goes before the conversation's own system message, unless that has it."""
    first = prompt[0]
    if not system.strip() or (first["role"] == "system" and system.strip() in first["content"]):
        return prompt
    if first["role"] != "system":
        return [make_message("system", system), *prompt]
    return [first | {"content": f"{system}\n\n{first['content']}".strip()}, *prompt[1:]]


def name_in(row: Row, column: str) -> str | None:
    """A list of annotators names the several people behind a label, which is then no one's."""
    value = row.get(column)
    if not isinstance(value, str | int | float):
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A table with a gap in a column of numbers turns 7 into 7.0.
    return fields.text(value, column).strip() or None


def is_alpaca(row: Row) -> bool:
    return row.get("instruction") is not None and row["instruction"] is row.get("prompt")


def whole_prompt(row: Row, prompt: Text | None) -> Text | None:
    """Alpaca keeps a part of the question in `input`, and earlier turns in `history`."""
    if isinstance(prompt, str) and is_alpaca(row) and not is_blank(row.get("input")):
        prompt += "\n" + fields.text(row["input"], "input")
    history = []
    for turn in fields.items(row.get("history"), "history"):
        if isinstance(turn, list | tuple) and len(turn) == 2:
            history += [
                make_message(role, fields.text(x, "history"))
                for role, x in zip(("user", "assistant"), turn, strict=True)
            ]
        else:
            history.append(messages.message(turn, "history"))
    return history + as_turns(prompt or [], "user") if history else prompt


def what_it_holds(row: Row) -> str:
    """Why a row that has a prompt and no two replies is skipped."""
    if is_blank(row.get("completion")) and not conversation_in(row):
        return "no replies"
    return "a demonstration" if is_blank(row.get("thumb")) else "one reply with a thumb"


def listing(names: Iterable[Any]) -> str:
    return f"its columns are {', '.join(map(str, names)):.300}"
