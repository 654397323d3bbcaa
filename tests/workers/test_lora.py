import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from prefray import PrefrayError
from prefray.data.pairs import batch_of
from prefray.spec.models import locate_policy
from prefray.workers.reference import ReferenceWorker
from tests.helpers import by_pair, make_trainer, own_logps, random_pairs, save_model

PAIRS = random_pairs([(9, 5, 7), (3, 8, 2), (12, 1, 6)])


def roles(settings, precision="fp32"):
    source = locate_policy(settings)
    return make_trainer(source, precision, 1024, settings), ReferenceWorker(source, precision, 1024)


def save_adapter(base, folder, **options):
    """One that has moved away from its base, made by peft alone."""
    torch.manual_seed(3)
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_existing_adapter_is_the_reference_too(config, model, tmp_path, precision):
    adapted = save_adapter(model, tmp_path / "adapter", lora_dropout=0.3)
    trainer, reference = roles(config(f"model.name={tmp_path / 'adapter'}"), precision)
    scores = by_pair(reference.score, PAIRS)
    tolerance = 1e-5 if precision == "fp32" else 2e-2
    np.testing.assert_allclose(scores, own_logps(adapted, PAIRS).detach(), tolerance)
    assert trainer.step(batch_of(PAIRS), scores, 1e-2).metrics["loss"] == pytest.approx(
        math.log(2), 1e-6
    )
    assert trainer.step(batch_of(PAIRS), scores, 1e-2).metrics["loss"] < 0.65
    assert trainer.plain_path_reason() is None


@pytest.mark.parametrize(
    "options", [{"lora_bias": True}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 3}}]
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_scores_as_in_peft_whatever_its_options(config, model, tmp_path, options):
    expected = own_logps(save_adapter(model, tmp_path / "adapter", **options), PAIRS).detach()
    for role in roles(config(f"model.name={tmp_path / 'adapter'}")):
        np.testing.assert_allclose(by_pair(role.score, PAIRS), expected, 1e-5)


def test_a_new_adapter_has_pefts_gradient(config, model, tmp_path):
    trainer, reference = roles(config("model.lora={rank: 4, alpha: 6}", "loss.type=dpo"))
    scores = by_pair(reference.score, PAIRS)
    assert trainer.step(batch_of(PAIRS), scores, 1e-2).metrics["loss"] == pytest.approx(
        math.log(2), 1e-6
    )
    trainer.export(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(model)
    peer = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert (peer.peft_config["default"].r, peer.peft_config["default"].lora_alpha) == (4, 6)
    ratios = own_logps(peer, PAIRS) - torch.from_numpy(scores)
    (-(0.1 * (ratios[:, 0] - ratios[:, 1])).sigmoid().log().mean()).backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in peer.parameters() if w.requires_grad])
    assert trainer.step(batch_of(PAIRS), scores, 0).metrics["grad_norm"] == pytest.approx(
        norm.item(), rel=1e-4
    )


@pytest.mark.parametrize(("family", "shape"), [("llama", {"attention_bias": True}), ("gpt2", {})])
def test_merging_gives_what_peft_merges(config, tmp_path, family, shape):
    base = save_model(tmp_path / "base", family, **shape)
    expected = save_adapter(base, tmp_path / "adapter", use_rslora=True).merge_and_unload()
    trainer, _ = roles(config(f"model.name={tmp_path / 'adapter'}", "model.lora.merge=true"))
    trainer.export(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_other_kinds_of_adapter_train_and_export(config, model, tmp_path, options):
    save_adapter(model, tmp_path / "adapter", **options)
    trainer, reference = roles(config(f"model.name={tmp_path / 'adapter'}"))
    trainer.step(batch_of(PAIRS), by_pair(reference.score, PAIRS), 1e-2)
    trainer.export(tmp_path / "out")
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), tmp_path / "out"
    )
    np.testing.assert_allclose(
        own_logps(loaded, PAIRS).detach(), by_pair(trainer.score, PAIRS), 1e-5
    )


def test_an_adapter_that_cannot_be_merged_is_refused_before_it_trains(config, model, tmp_path):
    save_adapter(model, tmp_path / "adapter", alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    with pytest.raises(PrefrayError, match="this adapter cannot be merged"):
        roles(config(f"model.name={tmp_path / 'adapter'}", "model.lora.merge=true"))


def test_settings_that_cannot_apply_are_refused(config, model, tmp_path):
    save_adapter(model, tmp_path / "adapter")
    with pytest.raises(PrefrayError, match="keeps its own rank"):
        roles(config(f"model.name={tmp_path / 'adapter'}", "model.lora.rank=8"))
    with pytest.raises(PrefrayError, match=r"cannot add the LoRA adapter.*no_such_layer"):
        roles(config("model.lora.targets=[no_such_layer]"))
    with pytest.raises(PrefrayError, match=r"no layer named k_prj"):
        roles(config("model.lora.targets=[q_proj, k_prj]"))
