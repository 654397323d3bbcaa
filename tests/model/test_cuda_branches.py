"""The branches that a GPU takes, on fake tensors: devices, types and shapes, but no values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.attention import flex_attention

from prefray.model import attention, flex
from prefray.model.pack import pack
from prefray.model.probe import choose_scorer
from prefray.model.score import PackedScorer
from tests.helpers import by_pair, gradient, make_model, make_pair, random_pairs, relative_error
from tests.model.architectures import FAST, dpo_loss, oracle

PAIRS = random_pairs([(30, 20, 14), (1, 1, 1), (11, 36, 33)])
KERNELS = {"gemma2": "eager", "gpt_oss": "eager", "deepseek_v3": "sdpa"}


def fake_scorer(family, dtype, device):
    with torch.device(device):
        model = make_model(family, **FAST[family], dtype=dtype)
    model.set_attn_implementation(attention.NAME)
    # transformers would ask the driver which kernel suits the experts.
    model.set_experts_implementation(
        "batched_mm" if "num_experts_per_tok" in FAST[family] else "eager"
    )
    return PackedScorer(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", FAST)
def test_devices_types_and_shapes_agree_going_forward(family, dtype, monkeypatch):
    monkeypatch.setattr(attention, "is_ampere_or_later", lambda: True)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        scorer = fake_scorer(family, dtype, "cuda")
        logps = by_pair(scorer, PAIRS)
    assert (logps.device.type, logps.dtype, logps.shape) == ("cuda", torch.float32, (3, 2))
    usual = "flash" if dtype == torch.bfloat16 else "sdpa"
    assert scorer.path().attention == KERNELS.get(family, usual)


@pytest.mark.parametrize("family", [name for name in FAST if name not in KERNELS])
def test_types_and_shapes_agree_going_backward_through_flash(family, monkeypatch):
    """Autograd asks the driver for a CUDA tensor's stream, so these claim to be on the CPU."""
    monkeypatch.setattr(attention, "has_flash", lambda *_: True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        scorer = fake_scorer(family, torch.bfloat16, "cpu")
        by_pair(scorer, PAIRS).sum().backward()
    assert scorer.path().attention == "flash"
    assert all(
        (w.grad.shape, w.grad.dtype) == (w.shape, w.dtype) for w in scorer.model.parameters()
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", KERNELS)
def test_flex_attention_gives_the_models_own_scores(family, monkeypatch):
    """Uncompiled, torch's FlexAttention is plain arithmetic, which a CPU can do."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(attention, "has_flex", lambda *_: True)
    model = make_model(family, **FAST[family])
    expected, expected_gradient = oracle(model, PAIRS)
    model.set_attn_implementation(attention.NAME)
    scorer = PackedScorer(model)
    logps = by_pair(scorer, PAIRS)
    dpo_loss(logps).backward()
    assert scorer.path().attention == "flex"
    torch.testing.assert_close(logps, expected, rtol=1e-6, atol=1e-4)
    assert relative_error(gradient(model), expected_gradient) < 1e-4


ids = st.lists(st.integers(4, 5), min_size=1, max_size=14)


@given(
    pairs=st.lists(st.builds(make_pair, ids, ids, ids), min_size=1, max_size=4),
    window=st.sampled_from([None, 3, 10]),
    block=st.sampled_from([2, 3, 4]),
)
def test_the_block_mask_lets_each_token_see_its_own_sequence(pairs, window, block):
    segments = pack(pairs, torch.device("cpu")).segments
    count = len(segments.ends)
    expected = torch.zeros(count, count, dtype=torch.bool)
    runs = zip(segments.keys.split(segments.key_lengths), segments.query_lengths, strict=True)
    for keys, queries in runs:
        for end in range(len(keys) - queries + 1, len(keys) + 1):
            seen = keys[:end]
            is_filler = not segments.positions[seen].any()
            expected[seen[-1], seen if is_filler or not window else seen[-window:]] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", block)
        mask = flex.block_mask(segments, window)

    def covered(counts, indices):
        chosen = torch.zeros_like(indices[0, 0], dtype=torch.bool)
        chosen.scatter_(1, indices[0, 0].long(), torch.arange(len(chosen)) < counts[0, 0, :, None])
        return chosen.repeat_interleave(block, 0).repeat_interleave(block, 1)[:count, :count]

    places = torch.arange(count)
    partly = covered(mask.kv_num_blocks, mask.kv_indices)
    found = partly & mask.mask_mod(0, 0, places[:, None], places)
    assert torch.equal(found | covered(mask.full_kv_num_blocks, mask.full_kv_indices), expected)


def test_a_failed_compile_is_reported_once_and_changes_no_result(monkeypatch, capfd):
    tries, compile_ = [], torch.compile

    def no_compiler(*_):
        tries.append(1)
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(
        torch, "compile", lambda f, options, **rest: compile_(f, backend=no_compiler, **rest)
    )
    model = make_model()
    _, expected_gradient = oracle(model, PAIRS)
    scorer = choose_scorer(model, 100)[0]
    scorer.compile()
    scorer.recompute_activations()
    dpo_loss(by_pair(scorer, PAIRS)).backward()
    torch.compiler.reset()
    assert relative_error(gradient(model), expected_gradient) < 1e-4
    assert scorer.path() == ("sdpa", 2, 0, "RuntimeError('Failed to find C compiler')")
    assert (len(tries), capfd.readouterr().err) == (1, "")
