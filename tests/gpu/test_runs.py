"""Whole runs through Ray, on one GPU."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import prefray
from prefray.losses import dpo
from tests.helpers import read_metrics, relative_error, save_model, text_rows
from tests.rollout.helpers import letters

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cluster")]
ROWS = text_rows(64)
LEARNS = ("train.batch_size=8", "train.learning_rate=2e-3", "train.warmup=0", "loss.type=dpo")
BACKENDS = {
    "full": "",
    "lora": "model.lora={} train.learning_rate=1e-2",
    "qlora": "model.lora={} model.quantize=nf4 train.learning_rate=1e-2",
    "zero2": "trainer.backend=deepspeed trainer.zero_stage=2",
    "zero3": "trainer.backend=deepspeed trainer.zero_stage=3",
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), hidden_size=128, initializer_range=0.05)


@pytest.fixture
def settings(config, wide):
    return lambda *more: config(f"model.name={wide}", "model.precision=bf16", *LEARNS, *more)


def weights(result):
    files = result.model_path.glob("*.safetensors")
    found = {name: weight for file in files for name, weight in load_file(file).items()}
    return torch.cat([found[name].flatten() for name in sorted(found)])


def interrupt(metrics):
    if metrics["step"] == 4:
        raise InterruptedError


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_learns_and_resumes_to_the_same_weights(backend, settings, device, tmp_path):
    own = BACKENDS[backend].split()
    if backend == "qlora":
        pytest.importorskip("bitsandbytes")  # A GPU image may come without it.
    whole = prefray.train(settings(*own, f"output={tmp_path / 'whole'}"), train_data=ROWS)
    losses = [line["loss"] for line in read_metrics(tmp_path / "whole")]
    assert whole.summary["setup"]["device"] == device.type
    assert losses[0] == pytest.approx(math.log(2), abs=3e-3) and losses[-1] < 0.45
    with pytest.raises(InterruptedError):
        prefray.train(settings(*own), train_data=ROWS, callbacks=[interrupt])
    resumed = prefray.train(settings(*own), train_data=ROWS)
    again = [line["loss"] for line in read_metrics(tmp_path / "output")]
    assert again == pytest.approx(losses, abs=0.02)  # A GPU adds gradients up in no fixed order.
    assert relative_error(weights(resumed), weights(whole)) < 0.03


@pytest.mark.parametrize("backend", ["full", "zero3"])
def test_a_run_goes_on_in_smaller_packs_when_memory_runs_out(backend, settings, device, tmp_path):
    def greedy(comparison):
        if len(comparison.chosen) > 4 and comparison.chosen.requires_grad:
            comparison.chosen.new_empty(1 << 50)
        return dpo(comparison)

    result = prefray.train(settings(*BACKENDS[backend].split()), train_data=ROWS, loss=greedy)
    lines = read_metrics(tmp_path / "output")
    assert result.summary["setup"]["tokens_per_pack"] < 200
    assert [line["step"] for line in lines] == list(range(1, 9)) and lines[-1]["loss"] < 0.45


@pytest.mark.parametrize("backend", ["full", "lora"])
def test_an_online_run_samples_from_the_trainers_weights(backend, settings, tmp_path):
    online = ("online.max_new_tokens=8", "online.max_staleness=0", "train.max_steps=12")
    prompts = [{"prompt": row["prompt"]} for row in ROWS]
    prefray.train(settings(*BACKENDS[backend].split(), *online), train_data=prompts, judge=letters)
    lines = read_metrics(tmp_path / "output")
    assert max(line["online/logprob_gap"] for line in lines) < 0.03
    assert np.mean([line["online/kl"] for line in lines[-4:]]) > 0.3
