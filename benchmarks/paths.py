"""Full, LoRA and QLoRA training beside tuned TRL, on short and long prompts with 2 and 8 replies.

    python -m benchmarks.paths

The model has random weights. TRL computes every pair apart, so its rate in pairs a second is the
same for any number of replies, and is measured with two.
"""

import itertools
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path

import prefray
from benchmarks.noise import warm_actors
from benchmarks.noise_tables import table
from benchmarks.peer import train_with_trl
from benchmarks.speed import ON_GPU, apart, prepare_environment, run_prefray
from benchmarks.synthetic import WORDS, save_llama
from prefray.model.load import fastest_precision
from prefray.spec.run import prepare_run

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)
SHAPE = dict(
    zip(SIZES, (1536, 8960, 28, 12, 151_936) if ON_GPU else (384, 1024, 4, 6, 4096), strict=True)
)
METHODS = {"full": [], "LoRA": ["model.lora={}"], "QLoRA": ["model.lora={}", "model.quantize=nf4"]}
REPLY, UPDATES = 80, {120: 3, 8000: 2}
"""By the prompt's tokens. The first update is not timed."""


def rows(count, prompt, replies):
    draw = random.Random(0)

    def text(tokens):
        return chr(draw.randrange(33, 127)) + "".join(draw.choices(WORDS, k=tokens - 1))

    return [
        {
            "prompt": text(prompt),
            "responses": [text(REPLY - 1) for _ in range(replies)],
            "ranks": list(range(replies)),
        }
        for _ in range(count)
    ]


def batch_rows(prompt, replies):
    return (16 if prompt < 1000 else 2) * (4 if ON_GPU else 1) // replies or 1


def config(model, method, prompt, replies):
    settings = {
        "output": tempfile.mkdtemp(dir=model.parent),
        "cache_dir": None,
        "model": {"name": model},
        "data": {"max_length": 8192, "eval_share": None},
        "loss": {"type": "dpo"},
        "train": {"batch_size": batch_rows(prompt, replies), "batch_unit": "row"},
    }
    data = rows(UPDATES[prompt] * batch_rows(prompt, replies), prompt, replies)
    return prefray.load_config(settings, METHODS[method]), data


def peer_rate(model, method, prompt):
    spec = prepare_run(*config(model, method, prompt, 2))
    batches = [spec.train.take(batch) for batch in spec.order]
    kernels = [{"use_liger_kernel": True}] if ON_GPU else [{}, {"attention": "eager"}]
    kernels = kernels[:1] if prompt > 1000 else kernels  # Eager attention is quadratic in memory.
    rates = []
    for kernel, size in itertools.product(
        kernels, (2, 8, 32)[: 2 + ON_GPU] if prompt < 1000 else [1]
    ):
        options = {"micro_batch": size, "gradient_checkpointing": False, "method": method, **kernel}
        log = train_with_trl(model, batches, bf16=fastest_precision() == "bf16", **options)
        rates.append(sum(map(len, batches[1:])) / (log[-1]["time"] - log[0]["time"]))
    return max(rates)


def own_rate(model, method, prompt, replies):
    settings, data = config(model, method, prompt, replies)
    times = run_prefray(settings, train_data=data)
    pairs = batch_rows(prompt, replies) * replies * (replies - 1) / 2
    return pairs * (len(times) - 1) / (times[-1] - times[0])


def compare(folder):
    model = save_llama(Path(folder, "model"), max_position_embeddings=8192, **SHAPE)
    # Actors that outlive a run save its start, but on a GPU the reference must leave.
    with prefray.connected(), nullcontext() if ON_GPU else warm_actors():
        for method, prompt in itertools.product(METHODS, UPDATES):
            theirs = apart(peer_rate, model, method, prompt)
            ours = (own_rate(model, method, prompt, replies) for replies in (2, 8))
            yield [method, prompt, f"{theirs:.3g}", *(f"{r:.3g} ({r / theirs:.2f}x)" for r in ours)]


if __name__ == "__main__":
    prepare_environment()
    with tempfile.TemporaryDirectory() as folder:
        table("Method, Prompt tokens, TRL, prefray with 2 replies, With 8", compare(folder))
