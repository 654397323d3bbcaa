"""Show the result of `prefray plan` to a person."""

import shlex
from collections.abc import Iterator
from typing import Any

from prefray.model.memory import MemoryPlan
from prefray.report.describe import plan_words
from prefray.report.page.words import counted, duration


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def plan_lines(result: dict[str, Any], on: str) -> Iterator[str]:
    for name, own in result.get("stages", {}).items():
        yield f"Stage {name}"
        yield from (f"  {line}" for line in plan_lines(own, on))
    if "stages" in result:
        return
    yield f"The run {'fits' if result['fits'] else 'does not fit'} on {on}."
    if shortfall := result["shortfall"]:
        yield f"T{shortfall[1:]}."
    if change := result["change"]:
        yield f"It fits with: {shlex.join(change)}"
    elif not result["fits"]:
        yield "Nor does it with QLoRA and shorter rows, so it needs larger GPUs."
    if result["gpus"]:
        yield f"The peak on each GPU, of the {gib(result['capacity'])} that a run can use:"
    for gpu in result["gpus"]:
        roles = ", ".join(f"{role} {gib(size)}" for role, size in gpu["roles"].items())
        yield f"  {gpu['phase']}, on {counted(gpu['count'], 'GPU')}: {gib(gpu['peak'])} ({roles})"
    if result["fits"]:
        if idle := result["idle_gpus"]:
            yield f"{counted(idle, 'GPU')} would be idle; raise trainer.workers to use more."
        budget = plan_words(MemoryPlan(**result["budget"]))
        yield f"It trains in {result['precision']}, with {budget}."
    yield f"A checkpoint takes {gib(result['checkpoint_bytes'])}."
    source = "has" if result["from_data"] else "is taken from data.max_length to have"
    yield f"The longest example {source} {result['longest_pair']:,} tokens."
    if time := result["time"]:
        fastest, slowest = map(duration, time["seconds"])
        yield f"{counted(time['updates'], 'update')} should take {fastest} to {slowest}."
        yield f"That assumes {time['assumes']}."
    yield "Memory is traced from the model's shapes, and not measured on a GPU."
