import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from prefray import PrefrayError
from prefray.data.pairs import batch_of
from prefray.errors import UpdateRefused
from prefray.model.memory import MemoryPlan
from prefray.model.source import locate
from prefray.spec.models import locate_policy
from prefray.workers.reference import ReferenceWorker
from tests.helpers import (
    by_pair,
    gradient,
    make_model,
    make_trainer,
    own_logps,
    random_pairs,
    relative_error,
    save_model,
)

PAIRS = random_pairs(
    [(9, 5, 7), (3, 8, 2), (12, 1, 6), (5, 9, 9), (2, 4, 11), (7, 7, 3), (4, 2, 2)]
)
REFERENCE = own_logps(make_model(seed=1), PAIRS).detach().numpy()


@pytest.fixture
def trainer(config):
    def make(*overrides, precision="fp32", loss=None):
        settings = config(*overrides)
        return make_trainer(locate(settings.model.name), precision, 1024, settings, loss)

    return make


def weights(model):
    return torch.cat([p.detach().flatten().float() for p in model.parameters()])


def masters(role):
    return torch.cat([weight.flatten() for weight in role.backend.masters.values()])


@pytest.mark.parametrize("budget", [10_000, 60, 1])
@pytest.mark.parametrize("loss", ["dpo", "drdpo"])
def test_any_packing_gives_the_whole_batchs_gradient(trainer, loss, budget):
    model, shares = make_model(), torch.arange(1.0, 8)
    ratios = own_logps(model, PAIRS) - torch.from_numpy(REFERENCE)
    p = torch.sigmoid(0.1 * (ratios[:, 0] - ratios[:, 1]))
    expected = -(shares * p.log()).sum() / 28 if loss == "dpo" else -((shares * p).sum() / 28).log()
    expected.backward()

    role = trainer(f"loss.type={loss}", "train.max_grad_norm=null")
    role.apply_plan(MemoryPlan(budget, False))
    metrics = role.step(
        batch_of([replace(p, weight=p.row + 1) for p in PAIRS]), REFERENCE, 1e-3
    ).metrics
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["grad_norm"] == pytest.approx(gradient(model).norm().item(), rel=1e-4)
    # Adam hides a wrong scale in the weights, so look at what it took in.
    state = role.backend.state()
    taken = [state[f"{name}.exp_avg"].flatten() / 0.1 for name, _ in model.named_parameters()]
    assert relative_error(torch.cat(taken), gradient(model)) < 1e-4


@pytest.mark.parametrize(("loss", "first"), [("dpo", math.log(2)), ("ipo", 25)])
@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_is_off(trainer, tmp_path, loss, first, recompute):
    folder = save_model(tmp_path / "gpt2", "gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3)
    role = trainer(f"model.name={folder}", f"loss.type={loss}")
    role.apply_plan(MemoryPlan(1000, recompute))
    scores = by_pair(ReferenceWorker(locate(str(folder)), "fp32", 1024).score, PAIRS)
    assert role.step(batch_of(PAIRS), scores, 1e-3).metrics["loss"] == pytest.approx(
        first, rel=1e-6
    )


def test_first_margins_of_long_replies_are_zero_in_bf16(trainer, model):
    pairs = random_pairs([(20, 1000, 990), (5, 30, 1000)])
    scores = by_pair(ReferenceWorker(locate(str(model)), "bf16", 1024).score, pairs)
    update = trainer(precision="bf16").step(batch_of(pairs), scores, 1e-3)
    np.testing.assert_array_equal(update.scores, scores)
    np.testing.assert_allclose(scores, own_logps(make_model(), pairs).detach(), rtol=2e-4)


def test_tiny_steps_in_bf16_move_the_weights_and_survive_export(trainer, tmp_path):
    role = trainer(precision="bf16")
    for _ in range(100):
        role.step(batch_of(PAIRS[:2]), REFERENCE[:2], 5e-7)
    role.export(tmp_path / "exported")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    moved = (
        exported.model.layers[0].mlp.up_proj.weight
        - make_model().model.layers[0].mlp.up_proj.weight
    ).abs()
    assert moved.median().item() == pytest.approx(100 * 5e-7, rel=0.05)
    assert torch.equal(weights(role.scorer.model), weights(exported).bfloat16().float())


def test_export_keeps_generation_settings_that_transformers_would_refuse(trainer, tmp_path):
    folder = save_model(tmp_path / "start")
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    trainer(f"model.name={folder}").export(tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.6
    assert torch.equal(
        weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), weights(make_model())
    )


def run_out_of_memory(role, when):
    """Fail going backward through the first layer, when the later ones have their gradients."""

    def watch(module, args, output):
        def fail(_):
            if when(output.shape[1]):
                raise torch.OutOfMemoryError

        output.register_hook(fail)

    role.scorer.model.model.layers[0].register_forward_hook(watch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_running_out_of_memory_changes_only_the_plan(trainer, precision):
    calm, pressed = trainer(precision=precision), trainer(precision=precision)
    run_out_of_memory(pressed, lambda tokens: tokens > 48)
    expected, update = (role.step(batch_of(PAIRS), REFERENCE, 1e-3) for role in (calm, pressed))
    assert update.plan.tokens_per_pack < 64
    assert update.metrics == pytest.approx(
        expected.metrics, rel=1e-5 if precision == "fp32" else 1e-2
    )


def test_a_pair_that_does_not_fit_alone_turns_on_recomputing_and_keeps_the_budget(trainer):
    role = trainer()
    role.apply_plan(MemoryPlan(100, False))
    run_out_of_memory(role, lambda tokens: tokens > 200 and not role.scorer.recomputes)
    pairs = [*PAIRS[1:], *random_pairs([(100, 100, 100)])]
    assert role.step(batch_of(pairs), REFERENCE, 1e-3).plan == MemoryPlan(100, True)


def test_when_nothing_fits_the_longest_sequence_is_named(trainer):
    role = trainer()
    run_out_of_memory(role, lambda _: True)
    with pytest.raises(UpdateRefused, match=r"out of memory.* row 3 alone.*data\.max_length"):
        role.step(batch_of(PAIRS), REFERENCE, 1e-3)


def test_a_non_finite_loss_names_its_rows_and_leaves_the_weights(trainer):
    role, reference = trainer(), REFERENCE.copy()
    reference[[2, 5], 0] = np.nan, np.inf
    with pytest.raises(UpdateRefused, match=r"loss is not finite on rows 2, 5\."):
        role.step(batch_of(PAIRS), reference, 1e-3)
    assert torch.equal(masters(role), weights(make_model()))
    assert math.isfinite(role.step(batch_of(PAIRS), REFERENCE, 1e-3).metrics["grad_norm"])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("row", [0, 3, 6])
def test_a_nan_is_not_blamed_on_its_neighbours_in_a_pack(trainer, precision, fault, row):
    role, marker = trainer(precision=precision), 2
    pairs = [
        replace(p, prompt=np.insert(p.prompt, 1, marker)) if p.row == row else p for p in PAIRS
    ]

    def spoil(_, inputs, output):
        scale = torch.where(inputs[0] == marker, math.nan, 1.0)[..., None].to(output.dtype)
        if fault == "loss":
            return output * scale
        output.register_hook(lambda gradient: gradient * scale)

    role.model.get_input_embeddings().register_forward_hook(spoil)
    with pytest.raises(UpdateRefused, match=rf"{fault} is not finite on row {row}\."):
        role.step(batch_of(pairs), REFERENCE, 1e-3)
    assert torch.equal(masters(role), weights(make_model()))
    others = [index for index in range(len(PAIRS)) if index != row]
    arguments = (batch_of(PAIRS).take(others), REFERENCE[others], 1e-3)
    untouched = trainer(precision=precision)
    assert role.step(*arguments).metrics == untouched.step(*arguments).metrics
    assert torch.equal(masters(role), masters(untouched))


def test_a_non_finite_gradient_leaves_the_weights(trainer):
    role = trainer(loss=lambda c: (c.h * 0).sqrt())
    with pytest.raises(UpdateRefused, match="gradient is not finite on rows 0, 1"):
        role.step(batch_of(PAIRS[:2]), REFERENCE[:2], 1e-3)
    assert torch.equal(masters(role), weights(make_model()))


def test_an_update_that_fails_half_way_leaves_no_gradient_behind(trainer):
    calls = itertools.count()
    role = trainer(loss=lambda c: -c.h if next(calls) != 2 else 1 / 0)
    role.apply_plan(MemoryPlan(30, False))
    with pytest.raises(ZeroDivisionError):
        role.step(batch_of(PAIRS), REFERENCE, 1e-3)
    expected = trainer(loss=lambda c: -c.h).step(batch_of(PAIRS), REFERENCE, 1e-3).metrics
    assert role.step(batch_of(PAIRS), REFERENCE, 1e-3).metrics == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_reduces_by_itself_is_refused(trainer):
    with pytest.raises(PrefrayError, match="one value for each pair"):
        trainer(loss=lambda c: c.h.mean()).step(batch_of(PAIRS), REFERENCE, 1e-3)


def test_missing_weights_are_not_made_up(trainer, tmp_path):
    file = save_model(tmp_path / "headless") / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if k != "lm_head.weight"}, file)
    with pytest.raises(PrefrayError, match=r"lacks 1 of the weights, such as lm_head\.weight"):
        trainer(f"model.name={file.parent}")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted_and_is_exported(config, tmp_path):
    folder = save_model(tmp_path / "own")
    (folder / "own_code.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
    described = json.loads((folder / "config.json").read_text())
    described |= {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(described))
    with pytest.raises(PrefrayError, match="contains custom code"):
        locate_policy(config(f"model.name={folder}")).config()
    settings = config(f"model.name={folder}", "model.trust_remote_code=true")
    make_trainer(locate_policy(settings), "fp32", 1024, settings).export(tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(exported).__name__ == "OwnModel"
    assert torch.equal(weights(exported), weights(make_model()))
