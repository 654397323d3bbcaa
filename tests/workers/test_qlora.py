"""QLoRA, against peft's own on bitsandbytes' layers."""

import math

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from prefray import PrefrayError
from prefray.config.online import GenerationConfig
from prefray.data.pairs import batch_of
from prefray.model.objective import Targets
from prefray.rollout.engines.base import Sampling
from prefray.spec.models import locate_policy
from prefray.workers.generator import GeneratorWorker
from prefray.workers.reference import ReferenceWorker
from tests.helpers import by_pair, groups_of, make_trainer, own_logps, random_pairs, save_model
from tests.rollout.helpers import largest_error, random_requests

PAIRS = random_pairs([(9, 5, 7), (3, 8, 2), (12, 1, 6)])
QLORA = ("model.lora.rank=4", "model.quantize=nf4", "loss.type=dpo")
SHAPE = {"hidden_size": 64, "intermediate_size": 128}


def in_four_bits(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    for layer in model.modules():  # Some processors would repack the weights, for inference only.
        vars(layer).update(
            {"support_avx512bf16_for_cpu": False} if hasattr(layer, "compute_dtype") else {}
        )
    return model


@pytest.mark.parametrize(("family", "shape"), [("llama", {"attention_bias": True}), ("gpt2", {})])
def test_it_has_pefts_scores_and_gradient_and_exports_what_it_trained(
    config, tmp_path, family, shape
):
    base = save_model(tmp_path / "base", family, **SHAPE | shape)
    settings = config(f"model.name={base}", *QLORA)
    trainer = make_trainer(source := locate_policy(settings), "fp32", 64, settings)
    scores = by_pair(ReferenceWorker(source, "fp32", 64).score, PAIRS)
    np.testing.assert_allclose(scores, own_logps(in_four_bits(base), PAIRS).detach(), 1e-5)
    assert (
        np.abs(
            scores - own_logps(AutoModelForCausalLM.from_pretrained(base), PAIRS).detach().numpy()
        ).max()
        > 0.01
    )
    assert trainer.step(batch_of(PAIRS), scores, 1e-2).metrics["loss"] == pytest.approx(math.log(2))
    assert trainer.plain_path_reason() is None
    np.testing.assert_allclose(trainer.read_base(groups_of(PAIRS))[:, 0], scores.ravel(), 1e-6)

    trainer.export(tmp_path / "adapter")
    peer = PeftModel.from_pretrained(
        in_four_bits(base), tmp_path / "adapter", is_trainable=True
    ).eval()
    ratios = own_logps(peer, PAIRS) - torch.from_numpy(scores)
    (loss := -(0.1 * (ratios[:, 0] - ratios[:, 1])).sigmoid().log().mean()).backward()
    trainer.accumulate(batch_of(PAIRS), Targets.of(batch_of(PAIRS), scores))
    for name, master in trainer.backend.masters.items():
        expected = peer.base_model.model.get_parameter(name).grad
        torch.testing.assert_close(master.grad / len(PAIRS), expected, rtol=1e-3, atol=1e-6)
    assert loss < 0.69

    trainer.as_adapter = trainer.exporter.as_adapter = False
    trainer.export(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        own_logps(merged, PAIRS), own_logps(peer, PAIRS), rtol=1e-5, atol=1e-4
    )


def test_in_bf16_the_first_loss_is_log_2(config):
    settings = config(*QLORA)
    trainer = make_trainer(source := locate_policy(settings), "bf16", 64, settings)
    scores = by_pair(ReferenceWorker(source, "bf16", 64).score, PAIRS)
    assert trainer.step(batch_of(PAIRS), scores, 1e-2).metrics["loss"] == pytest.approx(math.log(2))
    assert trainer.plain_path_reason() is None


@pytest.mark.parametrize("overrides", [QLORA, QLORA[::2]], ids=["QLoRA", "LoRA"])
def test_a_generator_follows_the_trainer_from_the_adapter_alone(config, tmp_path, overrides):
    settings = config(*overrides, "model.lora.merge=true")
    trainer = make_trainer(source := locate_policy(settings), "fp32", 64, settings)
    generator = GeneratorWorker(source, "fp32", 64, GenerationConfig(), None, settings.model.lora)
    trainer.step(batch_of(PAIRS), by_pair(trainer.score, PAIRS), 3e-2)
    trainer.export(tmp_path / "merged")
    merged, requests = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        random_requests([9, 4]),
    )
    assert largest_error(merged, requests, generator.generate(requests, Sampling(()))) > 0.1
    generator.update([trainer.adapter()], 1)
    assert largest_error(merged, requests, generator.generate(requests, Sampling(()))) < 1e-4
    assert all(".lora_" in name for name in trainer.adapter())


def test_it_needs_lora(config):
    with pytest.raises(PrefrayError, match="quantize is for a frozen base"):
        config("model.quantize=nf4")
