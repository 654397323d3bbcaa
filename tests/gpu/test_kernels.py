"""The GPU's attention kernels and compiled layers, against plain transformers."""

import numpy as np
import pytest
import torch

from prefray.model.probe import choose_scorer
from tests.helpers import by_pair, gradient, make_model, random_pairs, relative_error
from tests.model.architectures import FAST, PLAIN, dpo_loss, oracle

pytestmark = pytest.mark.gpu
# Long enough for whole and partial blocks of FlexAttention, and for windows that skip some.
PAIRS = random_pairs([(300, 200, 140), (1, 1, 1), (3, 1, 9), (110, 36, 330)])
FLEX = {"gemma2", "gpt_oss", "deepseek_v3"}


def wide_model(family, device):
    """The kernels take heads that are 16 wide or more."""
    settings = FAST[family] | {"hidden_size": 128, "initializer_range": 0.05}
    settings |= {"head_dim": 32} if "head_dim" in settings else {}
    return make_model(family, **settings).bfloat16().to(device)


def compiled_scorer(model):
    scorer, reason = choose_scorer(model, 1024)
    assert reason is None
    if model.device.type == "cuda":
        scorer.compile()
    return scorer


@pytest.mark.parametrize("family", FAST)
def test_bf16_is_as_close_to_fp32_as_plain_transformers(family, device, record_property):
    exact, exact_gradient = oracle(wide_model(family, device).float(), PAIRS)
    model = wide_model(family, device)
    own, own_gradient = oracle(model, PAIRS)
    scorer = compiled_scorer(model)
    if family in ("llama", "gemma2"):
        scorer.recompute_activations()
    logps = by_pair(scorer, PAIRS)
    dpo_loss(logps).backward()
    errors = {
        "score_error": relative_error(logps, exact),
        "plain_score_error": relative_error(own, exact),
        "gradient_error": relative_error(gradient(model), exact_gradient),
        "plain_gradient_error": relative_error(own_gradient, exact_gradient),
    }
    for item in errors.items():
        record_property(*item)
    assert errors["score_error"] < max(3 * errors["plain_score_error"], 2e-4)
    assert errors["gradient_error"] < 1.5 * errors["plain_gradient_error"]
    if device.type == "cuda":
        assert scorer.path() == ("flex" if family in FLEX else "flash", 2, 2, None)


@pytest.mark.parametrize("family", [*FAST, *(name for name in PLAIN if name not in FAST)])
def test_fp32_is_plain_transformers_and_tf32_does_not_mislead_the_probe(family, device):
    model = make_model(family, **(PLAIN | FAST)[family]).to(device)
    pairs = random_pairs([(30, 20, 14), (1, 1, 1), (11, 36, 33)])
    torch.backends.cudnn.allow_tf32 = False
    expected, expected_gradient = oracle(model, pairs)
    torch.set_float32_matmul_precision("high")
    scorer, reason = choose_scorer(model, 1024)
    torch.set_float32_matmul_precision("highest")
    assert (reason is None) == (family in FAST), reason
    logps = by_pair(scorer, pairs)
    dpo_loss(logps).backward()
    torch.testing.assert_close(logps, expected, rtol=1e-5, atol=1e-4)
    assert relative_error(gradient(model), expected_gradient) < 1e-4


def test_fp32_memory_grows_with_a_prompts_length_and_not_its_square(device):
    if device.type == "cpu":
        pytest.skip("torch counts only a GPU's memory")
    scorer, peaks = choose_scorer(make_model().to(device), 1024)[0], []
    for length in (8000, 16_000):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        by_pair(scorer, random_pairs([(length, 20, 20)])).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 2.2 * peaks[0]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_cached_score_differs_from_a_fresh_one_by_less_than_bf16_errs(
    family, device, record_property
):
    """A cached score comes from another pack, and from a graph that has no gradients."""
    pairs = random_pairs(np.random.default_rng(0).integers(20, 200, (12, 3)))
    exact, _ = oracle(wide_model(family, device).float(), pairs)
    scorer = compiled_scorer(wide_model(family, device))
    fresh = by_pair(scorer, pairs).detach()
    with torch.no_grad():
        cached = torch.cat([by_pair(scorer, pairs[start : start + 3]) for start in range(0, 12, 3)])
    difference, error = ((fresh - other).abs().mean().item() for other in (cached, exact))
    record_property("cached_against_fresh_nats", difference)
    record_property("bf16_against_fp32_nats", error)
    assert difference < error
