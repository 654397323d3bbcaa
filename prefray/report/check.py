"""Show the result of `prefray check` to a person."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from prefray.console import printable
from prefray.data.account import data_lines
from prefray.model.memory import MemoryPlan
from prefray.report.describe import length_line, plan_words

SHOWN_CHARS = 400
SIDE_NAMES = {
    "pairs": {"chosen": "chosen", "rejected": "rejected"},
    **{unit: {"chosen": "reply"} for unit in ("demonstrations", "thumbs")},
    "prompts": {},
}


def show_check(result: dict[str, Any]) -> None:
    for name, own in result.get("stages", {}).items():
        print(f"\nStage {name}")
        show_run(own)
    if "stages" not in result:
        show_run(result)


def show_run(result: dict[str, Any]) -> None:
    out, data = Console(markup=False, highlight=False, emoji=False), result["data"]
    names = SIDE_NAMES[data["unit"]]
    has_replies = bool(names)
    for line in (*data_lines(data), *[length_line(data)] * (len(names) == 2)):
        out.print(printable(line), soft_wrap=True)

    tokens = Table(
        f"Tokens (limit {data['max_length']:,})", "mean", "median", "95%", "longest", box=box.SIMPLE
    )
    for part, spread in data["tokens"].items():
        if has_replies or part == "prompt":
            tokens.add_row(names.get(part, part), *(f"{value:,}" for value in spread.values()))
    out.print(tokens)

    marks = ", with scored text in «marks»" * has_replies
    out.print(f"The first {data['unit']} as the model reads them{marks}:")
    for pair in data["preview"]:
        out.print(f"\nRow {pair['row']}" + f", label {pair['label']:g}" * has_replies, style="bold")
        out.print(f"  prompt:   {shown(pair['prompt'])}", soft_wrap=True)
        for side, name in names.items():
            text, at = Text(f"  {name + ':':9} "), 0
            for start, end in pair["scored"][side]:
                text.append(shown(pair[side][at:start]))
                text.append(f"«{shown(pair[side][start:end])}»", style="green")
                at = end
            out.print(text.append(shown(pair[side][at:])), soft_wrap=True)

    roles = Table("Role", "workers", "on", "weights and state", "activations", box=box.SIMPLE)
    for role, where in result["placement"].items():
        device = f"{where['gpus']:g} GPU" if where["gpus"] else "CPU"
        sizes = (f"{size / 2**30:.2f} GiB" for size in result["memory"].get(role, {}).values())
        roles.add_row(role, str(where["workers"]), device, *sizes)
    out.print(roles)
    out.print(
        f"{result['steps']:,} updates in {result['precision']}, at a learning rate of"
        f" {result['learning_rate']:g}. Memory is for each worker, with"
        f" {plan_words(MemoryPlan(**result['budget']))}"
        + (
            f", if the GPUs are {gpu}s; see prefray plan."
            if (gpu := result["assumed_gpu"])
            else "."
        ),
        soft_wrap=True,
    )


def shown(text: str) -> str:
    if len(text) > SHOWN_CHARS:
        text = f"{text[: SHOWN_CHARS // 2]} [...] {text[-SHOWN_CHARS // 2 :]}"
    return printable(text).replace("\n", "\\n")
