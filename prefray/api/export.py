"""`prefray export`: write any step that a run has kept, in this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from prefray.backends.saved import saved_masters
from prefray.config import Config, LoraConfig
from prefray.console import say, status
from prefray.driver.exports import config_last, model_damage
from prefray.errors import PrefrayError, explained
from prefray.model import lora
from prefray.model.exporter import Exporter
from prefray.model.load import mapped, quantise_base
from prefray.model.source import ModelSource
from prefray.model.weights import Fetch, plain_weights, refuse_unmergeable
from prefray.report.card import model_card
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.output import Output
from prefray.rundir.record import RECORD, STAGES
from prefray.spec.models import locate_policy, policy_tokenizer, saved_model
from prefray.storage import folder_at, move, partial_of, remove, staged

type Step = int | Literal["best"] | None
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NOTABLE_LOSS = 0.05


def export(
    output: str | PathLike[str],
    folder: str | PathLike[str],
    *,
    step: Step = None,
    merge: bool = False,
    dtype: str = "fp32",
) -> dict[str, Any]:
    """Write a run's model or adapter to a new or empty folder. It needs no cluster.

    Args:
        output: The run's folder.
        folder: Where to write.
        step: An update that has a checkpoint, or `best`. By default, the last that there is.
        merge: Add a LoRA adapter into its base, and write the whole model.
        dtype: `fp32`, `bf16` or `fp16`, for every weight.

    Returns:
        The `step`, the `dtype`, whether it `is_adapter`, and the share of the change from the
        starting weights that is `rounded_away`.
    """
    run, target = Output(str(output)), folder_at(str(folder))
    if dtype not in DTYPES:
        raise PrefrayError(f"the dtype should be one of {', '.join(DTYPES)}, not {dtype}")
    number, config = kept_step(run, step), run.recorded().config
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise PrefrayError(f"{folder} is not empty; export to another folder")
    policy, partial, lost = locate_policy(config), partial_of(target), 0.0
    if policy.digest != run.recorded().contents["model"]:
        raise PrefrayError(f"the files of {policy.name} have changed since the run; put them back")
    with (
        status(f"Exporting update {number}"),
        weights_at(run, config, policy, number) as (source, model, fetch),
        explained(f"cannot write the model to {folder}", Exception),
        ExitStack() as stack,
    ):
        as_adapter = lora.is_adapted(model) and not (merge or config.is_reward)
        exporter = Exporter(model, source, "fp32", as_adapter)
        remove(partial)
        stack.callback(remove, partial)
        with staged(partial) as local:
            policy_tokenizer(config, policy).save_pretrained(local)
            summary = run.summary() or {"setup": {"lora": lora.resolved(model)}}
            card = model_card(config, policy, summary, as_adapter, number, dtype)
            (local / "README.md").write_text(card, encoding="utf-8")
        if as_adapter:
            trained = {n: fetch(n) for n, w in model.named_parameters() if w.requires_grad}
            exporter.write_adapter(trained, partial, DTYPES[dtype])
        else:
            if source.adapter and not source.quantize:
                refuse_unmergeable(model)
            lost = rounded_away(model, fetch, policy, DTYPES[dtype]) if dtype != "fp32" else 0.0
            exporter.write_model(fetch, partial, dtype=DTYPES[dtype])
        for name in config_last(partial):
            move(partial / name, target / name)
    say(f"The {'adapter' if as_adapter else 'model'} of update {number} is in {folder}, in {dtype}")
    if lost >= NOTABLE_LOSS:
        say(
            f"{dtype} rounds away {lost:.0%} of the change that training made to the weights."
            f" To keep it, export in fp32{' or without merging' * lora.is_adapted(model)}"
        )
    return {"step": number, "dtype": dtype, "is_adapter": as_adapter, "rounded_away": lost}


def kept_step(run: Output, step: Step) -> int:
    if STAGES in (names := run.names()):
        raise PrefrayError(f"{run.name} holds stages; name the folder of one of them")
    if RECORD not in names:
        raise PrefrayError(f"{run.name} holds no run")
    checkpoints, summary = Checkpoints(run, 1), run.summary()
    kept = sorted({*checkpoints.steps(), *filter(None, [summary.get("steps")])})
    if not kept:
        raise PrefrayError(f"the run in {run.name} has no checkpoint and no model")
    found = kept[-1] if step is None else step
    if step == "best":
        found = summary.get("best_step") if summary else checkpoints.best_step()
    if found not in kept:
        why = (
            "a best step, which takes held-out data and checkpoints"
            if step == "best"
            else f"update {step}"
        )
        raise PrefrayError(f"the run has not kept {why}. It has {', '.join(map(str, kept))}")
    return int(found)


@contextmanager
def weights_at(
    run: Output, config: Config, policy: ModelSource, step: int
) -> Iterator[tuple[ModelSource, PreTrainedModel, Fetch]]:
    """A model of the right shape with its source, and what gives its weights at this step."""
    checkpoints = Checkpoints(run, 1)
    if step not in checkpoints.steps():
        if damage := model_damage(run):
            raise PrefrayError(f"cannot export update {step}, since {damage}")
        with saved_model(config, str(run.model)) as saved:
            model = adapted(saved)
            yield saved, model, lambda name: model.get_parameter(name).data
        return
    with explained(f"the checkpoint {checkpoints.at(step)} is damaged", ValueError, OSError):
        checkpoints.verified(step)
    model = adapted(policy, config.model.lora)
    with saved_masters(checkpoints.at(step) / "trainer") as master:

        def fetch(name: str) -> torch.Tensor:
            weight = model.get_parameter(name)
            return master(name) if weight.requires_grad else weight.data

        yield policy, model, fetch


def adapted(source: ModelSource, new: LoraConfig | None = None) -> PreTrainedModel:
    model = mapped(source, "fp32")
    lora.adapt(model, source, new)
    if source.quantize:
        quantise_base(model, "fp32")
    return model


def rounded_away(
    model: PreTrainedModel, fetch: Fetch, start: ModelSource, dtype: torch.dtype
) -> float:
    """The share of the weights' movement that is gone, measured along that movement."""
    kept = moved = 0.0
    for after, before in zip(
        plain_weights(model, fetch), plain_weights(adapted(start)), strict=False
    ):
        for name in (
            name for name in after.keys() & before.keys() if after[name].is_floating_point()
        ):
            new, old = after[name].float(), before[name].float()
            if not new.to(dtype).isfinite().all() and new.isfinite().all():
                raise PrefrayError(f"{name} is too large for this dtype; use bf16 or fp32")
            kept += ((new.to(dtype).float() - old.to(dtype).float()) * (new - old)).sum().item()
            moved += (new - old).square().sum().item()
    return max(0.0, 1 - kept / moved) if moved else 0.0
