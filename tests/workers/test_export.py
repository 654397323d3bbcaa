"""Every kind of start and of export, against transformers and peft."""

import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from prefray import PrefrayError
from prefray.config.online import GenerationConfig
from prefray.data.pairs import batch_of
from prefray.model.source import locate
from prefray.rollout.engines.base import Sampling
from prefray.workers import exact
from prefray.workers.generator import GeneratorWorker
from prefray.workers.reference import ReferenceWorker
from tests.helpers import by_pair, make_tokenizer, make_trainer, own_logps, random_pairs, save_model
from tests.rollout.helpers import largest_error, random_requests
from tests.workers.starts import (
    ADAPTERS,
    MROPE,
    MULTIMODAL,
    QWEN_VISION,
    TEXT,
    loaded,
    save_base,
    save_start,
)

PAIRS = random_pairs([(9, 5, 7), (3, 8, 2)])
LORA, MERGE = "model.lora.rank=2", "model.lora.merge=true"
CASES = [
    *((kind, "") for kind in (*MULTIMODAL, *ADAPTERS)),
    *((kind, MERGE) for kind in ("gemma3", "qwen3_5", *ADAPTERS)),
    *((kind, LORA) for kind in ("mistral3", "qwen3_5")),
    ("gemma3", "model.lora.targets=[q_proj]"),
    ("tied", "model.lora.targets=[lm_head]"),
    ("tied", f"model.lora.targets=[lm_head] {MERGE}"),
    ("tied", f"model.lora.targets=[embed_tokens] {MERGE}"),
]


def trainer_of(config, start, overrides="", precision="fp32"):
    return make_trainer(locate(str(start)), precision, 64, config(*overrides.split()))


def scores(model):
    with torch.no_grad():
        return own_logps(model, PAIRS).numpy()


def other_towers(model):
    model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
    text = ("model.language_model.", "lm_head.")
    return {name: w for name, w in model.state_dict().items() if not name.startswith(text)}


@pytest.mark.parametrize(("kind", "overrides"), CASES)
def test_the_export_is_what_was_trained_and_loads_as_its_source(config, tmp_path, kind, overrides):
    start, auto = save_start(tmp_path, kind)
    trainer, before = trainer_of(config, start, overrides), loaded(start, auto, kind)
    np.testing.assert_allclose(by_pair(trainer.score, PAIRS), scores(before), 1e-5)
    assert (trainer.plain_path_reason() is None) == ("qwen3_5" not in kind)
    trainer.step(batch_of(PAIRS), scores(before), 1e-2)
    trained = by_pair(trainer.score, PAIRS)
    assert np.abs(trained - scores(before)).max() > 0.01
    trainer.export(tmp_path / "out")
    after = loaded(tmp_path / "out", auto, kind)
    np.testing.assert_allclose(scores(after), trained, 1e-5)
    if auto is tf.AutoModelForImageTextToText:
        torch.testing.assert_close(other_towers(after), other_towers(before), rtol=0, atol=1e-7)
        assert (tmp_path / "out/preprocessor_config.json").exists()
        assert all(
            "language_model" in n
            or "model.layers" in n
            or n.startswith(("lm_head", "model.embed", "model.norm"))
            for n in trainer.backend.masters
        )
    if kind in ("qwen3_5", "qwen3_5-text-adapter"):  # Two classes load it.
        for other in (tf.AutoModelForCausalLM, tf.AutoModelForImageTextToText):
            np.testing.assert_allclose(scores(loaded(tmp_path / "out", other)), trained, 1e-5)
            np.testing.assert_allclose(
                scores(other.from_pretrained(tmp_path / "out")), trained, 1e-5
            )
    assert exact.hold(trainer, trainer.policy.source, trained=True)
    np.testing.assert_allclose(by_pair(partial(exact.score, trainer), PAIRS), trained, 1e-5)
    again = ReferenceWorker(locate(str(tmp_path / "out")), "fp32", 64)
    np.testing.assert_allclose(by_pair(again.score, PAIRS), trained, 1e-5)


@pytest.mark.parametrize("overrides", ["", MERGE])
@pytest.mark.parametrize("kind", ["gemma3", "saved-embeddings", "added-tokens"])
def test_bf16_rounds_nothing_in_the_export(config, tmp_path, kind, overrides):
    start, auto = save_start(tmp_path, kind)
    trainer = trainer_of(config, start, overrides, "bf16")
    trainer.step(batch_of(PAIRS), np.zeros((2, 2), np.float32), 1e-12)
    trainer.export(tmp_path / "out")
    before, after = loaded(start, auto, kind), loaded(tmp_path / "out", auto, kind)
    np.testing.assert_allclose(scores(after), scores(before), 1e-6)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        *((kind, "") for kind in ("mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_5-adapter")),
        *((kind, "") for kind in ("added-tokens", "replaced-tied-head")),
        ("tied", "model.lora.targets=[lm_head]"),
    ],
)
def test_the_generator_follows_the_trainer(config, tmp_path, kind, overrides):
    start, auto = save_start(tmp_path, kind)
    generator = GeneratorWorker(locate(str(start)), "fp32", 64, GenerationConfig())
    requests = random_requests([7, 3], samples=2)

    def error(folder):
        replies = generator.generate(requests, Sampling(()))
        return largest_error(loaded(folder, auto, kind), requests, replies)

    assert error(start) < 1e-4
    trainer = trainer_of(config, start, overrides)
    trainer.step(batch_of(PAIRS), np.zeros((2, 2), np.float32), 1e-2)
    trainer.export(tmp_path / "out")
    generator.update(trainer.named_weights(), 1)
    assert error(tmp_path / "out") < 1e-4
    generator.read(locate(str(start)))
    assert error(start) < 1e-4


@pytest.mark.parametrize("overrides", ["", LORA, MERGE])
def test_a_model_that_also_speaks_trains_the_part_that_writes(config, tmp_path, overrides):
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "output_dim": 32}
    thinker = {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION, "audio_config": audio}
    thinker |= {"vision_start_token_id": 2, "position_id_per_seconds": 25}
    shape = tf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    auto, base = tf.AutoModelForMultimodalLM, tmp_path / "base"
    auto.from_config(shape).save_pretrained(base)
    torch.save({}, base / "spk_dict.pt")
    trainer = trainer_of(config, base, overrides)
    trainer.step(batch_of(PAIRS), np.zeros((2, 2), np.float32), 1e-2)
    trainer.export(tmp_path / "out")
    if overrides == LORA:
        after = peft.PeftModel.from_pretrained(auto.from_pretrained(base), tmp_path / "out")
    else:
        after = auto.from_pretrained(tmp_path / "out")
    np.testing.assert_allclose(scores(after.thinker), by_pair(trainer.score, PAIRS), 1e-5)


def test_a_checkpoint_names_the_weights_as_the_causal_class_does(config, tmp_path):
    """Format 1 did, and its checkpoints must resume."""
    base = save_base(tmp_path / "base", "qwen3_5")
    names = dict(tf.AutoModelForCausalLM.from_pretrained(base).named_parameters())
    assert list(trainer_of(config, base).backend.masters) == list(names)


@pytest.mark.parametrize("given", [None, "{{ messages[0].content }}!"])
def test_the_processor_keeps_its_template_unless_the_job_has_another(config, tmp_path, given):
    base, tokenizer = save_base(tmp_path / "base", "gemma3"), make_tokenizer()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "with images"}))
    (base / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
    tokenizer.chat_template = given or tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path / "out")
    trainer_of(config, base).export(tmp_path / "out")
    settings, _ = tf.ProcessorMixin.get_processor_dict(tmp_path / "out")
    assert settings == {"image_seq_length": 4, "chat_template": given or "with images"}
    assert (
        tf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    )


def quantise(folder, settings):
    described = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(described | {"quantization_config": settings}))
    return folder


def test_fp8_weights_are_trained_and_exported_as_plain_ones(config, tmp_path):
    plain, base = save_model(tmp_path / "plain"), save_model(tmp_path / "fp8")
    weights, stored = load_file(plain / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        stored[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([n // 16 for n in weights[name].shape], 1 / 64)
        weights[name] = stored[name].float() / 64
    save_file(weights, plain / "model.safetensors")
    save_file(weights | stored, base / "model.safetensors")
    quantise(base, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    trainer = trainer_of(config, base)
    expected = scores(tf.AutoModelForCausalLM.from_pretrained(plain))
    np.testing.assert_allclose(trainer.step(batch_of(PAIRS), expected, 1e-2).scores, expected, 1e-5)
    trainer.export(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    exported = loaded(tmp_path / "out", tf.AutoModelForCausalLM)
    np.testing.assert_allclose(scores(exported), by_pair(trainer.score, PAIRS), 1e-5)


def test_other_quantised_weights_are_refused_before_they_load(tmp_path):
    with pytest.raises(PrefrayError, match="quantised with gptq"):
        locate(str(quantise(save_model(tmp_path), {"quant_method": "gptq", "bits": 4}))).config()
