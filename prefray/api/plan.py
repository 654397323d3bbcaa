"""`prefray plan`: whether a run fits on some GPUs, and how long it would take there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from prefray.cluster.hardware import Hardware, hardware_named
from prefray.config import Config, ConfigLike, load_config
from prefray.config.load import load_to_check
from prefray.config.stages import in_stage, stages_of
from prefray.console import say, status
from prefray.errors import PrefrayError
from prefray.model.load import Precision
from prefray.model.score import decoder_layers
from prefray.spec.memory import RunMemory
from prefray.spec.models import length_limit, locate_policy, locate_reference
from prefray.spec.run import RunSpec, prepare_run

SECOND_REPLY = 2048
"""Without data, the longest pair is taken to have at most this beyond `data.max_length`."""
SHORTEST = 512
EFFICIENCY = (0.55, 0.25)
"""The range of the share of a GPU's nominal rate that a run gets."""


def plan(config: ConfigLike, *, on: str, train_data: Any = None) -> dict[str, Any]:
    """Return what `prefray plan --json` prints. It needs only the model's config.json.

    Args:
        config: As for `train`. With data that can be read, the result has a range for the time.
        on: The hardware, such as `1xL4`, `8xH100` or `2x8xA100-80GB`.
        train_data: A list of rows, a Dataset or a DataFrame, in place of `data.train`.
    """
    hardware, settings = hardware_named(on), load_to_check(config)
    if not settings.stages:
        return plan_run(settings, hardware, train_data)
    stages = {}
    for stage in stages_of(settings):
        with in_stage(stage.name):
            stages[stage.name] = plan_run(stage.config, hardware, train_data)
    return {"fits": all(found["fits"] for found in stages.values()), "stages": stages}


def plan_run(config: Config, hardware: Hardware, train_data: Any) -> dict[str, Any]:
    precision: Precision = "bf16" if hardware.gpu.has_bf16 else "fp32"
    precision = precision if config.model.precision == "auto" else config.model.precision
    memory, spec = without_data(config, precision), None
    if config.data.train or train_data is not None:
        try:
            with status("Preparing the data"):
                spec = prepare_run(config, train_data, with_weights=False)
            memory = RunMemory.of(spec, precision)
        except PrefrayError as error:
            say(f"Planning without the data, since {error}")
    result = memory.on(hardware.nodes, hardware.gpu.capacity)
    used = sum(gpu["count"] for gpu in result["gpus"] if gpu["phase"] == "training")
    return result | {
        "idle_gpus": hardware.size - used,
        "longest_pair": memory.longest_pair,
        "from_data": bool(spec),
        "time": duration(spec, memory, hardware, result) if spec and result["fits"] else None,
        "change": None if result["fits"] else least_change(memory, hardware),
    }


def without_data(config: Config, precision: Precision) -> RunMemory:
    policy = locate_policy(config, with_weights=False)
    reference = locate_reference(config, policy, with_weights=False)
    length = length_limit(config, {policy, reference or policy})
    return RunMemory(config, policy, reference, precision, longest_pair(config, length), length)


def longest_pair(config: Config, length: int) -> int:
    return length + min(length, SECOND_REPLY) * (config.loss.unit == "pairs")


def least_change(memory: RunMemory, hardware: Hardware) -> list[str] | None:
    """The first overrides with which the run fits."""
    for overrides in changes(memory, hardware.size):
        config = load_config(memory.config, overrides)
        length, quantize = (
            min(memory.longest_sequence, config.data.max_length),
            config.model.quantize,
        )
        changed = RunMemory(
            config,
            replace(memory.policy, quantize=quantize),
            memory.reference and replace(memory.reference, quantize=quantize),
            memory.precision,
            min(memory.longest_pair, 2 * length)
            if length < memory.longest_sequence
            else memory.longest_pair,
            length,
        )
        if changed.on(hardware.nodes, hardware.gpu.capacity, least=True)["fits"]:
            return overrides
    return None


def changes(memory: RunMemory, gpus: int) -> Iterator[list[str]]:
    """Those that leave the result alone come first. Then LoRA, QLoRA, and last shorter rows."""
    config, model = memory.config, memory.config.model
    freed = [
        f"trainer.{name}=null"
        for name in ("recompute", "tokens_per_pack")
        if getattr(config.trainer, name) is not None
    ]
    counts = sorted({min(gpus, 2**power) for power in range(gpus.bit_length() + 1)})
    workers = [[], *([f"trainer.workers={n}"] for n in counts if n != config.trainer.workers)]
    spans = [[], *([f"reference.gpus={n}"] for n in counts[1:4] if config.uses_reference)]
    lora = [] if model.lora else ["model.lora={}"]
    methods = [[], *[lora] * bool(lora), *[[*lora, "model.quantize=nf4"]] * (not model.quantize)]
    halves = (memory.longest_sequence >> n for n in range(1, 12))
    shorter = [[*methods[-1], f"data.max_length={n}"] for n in halves if n >= SHORTEST]
    for method in methods + shorter:
        for extra in [[], freed][: 1 + bool(freed)]:
            yield from ([*method, *count, *span, *extra] for span in spans for count in workers)


def duration(
    spec: RunSpec, memory: RunMemory, hardware: Hardware, result: dict[str, Any]
) -> dict[str, Any]:
    """From the arithmetic of the forward and backward passes, with each prompt once."""
    config, model = spec.config, memory.trainer.model.model
    shape, online = model.config.get_text_config(), config.online
    active = getattr(shape, "num_experts_per_tok", None) or 0
    weights = sum(
        weight.numel() * (active / len(weight) if active and weight.ndim == 3 else 1)
        for layer in decoder_layers(model)
        for weight in layer.parameters()
    )
    prompts = spec.train.column("prompt_length").astype(float)
    replies = spec.train.tokens() - prompts + (2 * online.max_new_tokens if online else 0)
    sequences = prompts + replies / spec.train.replies
    attention = shape.num_hidden_layers * shape.hidden_size * sequences
    head = 0 if config.is_reward else shape.hidden_size * shape.vocab_size
    forward = 2 * np.mean((prompts + replies) * (weights + attention) + replies * head)
    examples = spec.steps * spec.order.pairs_per_batch
    is_lora = memory.trainer.trained < model.num_parameters() / 2
    passes = (2 if is_lora else 3) + result["budget"]["recompute"]
    scored = bool(config.uses_reference) * (examples if online else min(examples, len(spec.train)))
    flops = forward * (passes * examples + scored)
    rate = config.trainer.workers * hardware.gpu.tflops * 1e12
    return {
        "seconds": [round(flops / rate / share) for share in EFFICIENCY],
        "updates": spec.steps,
        "flops": flops,
        "assumes": f"{EFFICIENCY[1]:.0%} to {EFFICIENCY[0]:.0%} of {hardware.gpu.tflops:g} TFLOP/s"
        f" a GPU, and leaves out loading, compiling{', generating' * bool(online)} and evaluating",
    }
