import pytest
import torch

from prefray.model.probe import choose_scorer
from tests.helpers import make_model, relative_error


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_in_bf16_a_norms_gradients_stay_exact_over_a_long_pack(family):
    model = make_model(family).bfloat16()
    choose_scorer(model, 1024)
    norm = next(module for module in model.modules() if isinstance(module, torch.nn.LayerNorm))
    hidden, incoming = (torch.randn(2, 16384, 32) + 0.3).bfloat16()
    norm(hidden).backward(incoming)
    standard = torch.nn.functional.layer_norm(hidden.float(), [32])
    assert relative_error(norm.bias.grad.float(), incoming.float().sum(0)) < 0.004
    assert relative_error(norm.weight.grad.float(), (incoming * standard).sum(0)) < 0.004
