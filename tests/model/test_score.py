from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefray.data.groups import Reply, select
from prefray.model import blocked, head
from prefray.model.attention import by_segment
from prefray.model.pack import ALIGNMENT, pack
from prefray.model.probe import choose_scorer
from prefray.model.score import PackedScorer, PlainScorer
from tests.helpers import (
    by_pair,
    gradient,
    groups_of,
    make_model,
    make_pair,
    own_logps,
    random_pairs,
    relative_error,
)
from tests.model.architectures import FAST, PLAIN, dpo_loss, oracle

PAIRS = random_pairs([(30, 20, 14), (1, 1, 1), (3, 1, 9), (11, 36, 33)])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("family", "settings", "path"),
    [pytest.param(*case, PackedScorer, id=f"fast {case[0]}") for case in FAST.items()]
    + [pytest.param(*case, PlainScorer, id=f"plain {case[0]}") for case in PLAIN.items()],
)
def test_scores_and_gradients_are_the_models_own(family, settings, path, recompute):
    model = make_model(family, **settings)
    expected, expected_gradient = oracle(model, PAIRS)
    scorer, reason = choose_scorer(model, max_length=50)
    assert (type(scorer), reason is None) == (path, path is PackedScorer), reason
    scorer.chunk = 100
    if recompute:
        scorer.recompute_activations()
    logps = by_pair(scorer, PAIRS)
    dpo_loss(logps).backward()
    torch.testing.assert_close(logps, expected, rtol=1e-6, atol=1e-4)
    assert relative_error(gradient(model), expected_gradient) < 1e-4


@pytest.mark.parametrize(("family", "fast"), [("llama", True), ("gemma2", True), ("lfm2", False)])
def test_the_probe_is_as_sharp_in_bf16(family, fast):
    settings = (FAST if fast else PLAIN)[family] | {"initializer_range": 0.02}
    _, reason = choose_scorer(make_model(family, **settings).bfloat16(), 50)
    assert (reason is None) == fast


def test_the_probe_sets_aside_a_lower_precision_for_fp32_products():
    """As TF32 does on a GPU, "medium" rounds them on a CPU that has bf16 instructions."""
    model, seen = make_model(hidden_size=128), set()

    def note(*_):
        if not torch.is_grad_enabled():  # The search for leaks compares no values.
            seen.add(torch.get_float32_matmul_precision())

    model.lm_head.register_forward_hook(note)
    torch.set_float32_matmul_precision("medium")
    try:
        assert choose_scorer(model, 50)[1] is None
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixing_that_is_too_slight_to_show_in_the_scores_is_found(dtype):
    model = make_model("lfm2", **PLAIN["lfm2"], initializer_range=0.002).to(dtype)
    assert choose_scorer(model, 50)[1] == "it mixes tokens outside attention"


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_bf16_is_as_close_to_fp32_as_the_models_own_bf16(family, monkeypatch):
    monkeypatch.setattr(blocked, "BLOCK", 8)
    monkeypatch.setitem(head.BLOCK_ELEMENTS, "cpu", 3000)
    exact, exact_gradient = oracle(make_model(family, **FAST[family]).bfloat16().float(), PAIRS)
    model = make_model(family, **FAST[family]).bfloat16()
    own, own_gradient = oracle(model, PAIRS)
    logps = by_pair(choose_scorer(model, 50)[0], PAIRS)
    dpo_loss(logps).backward()
    assert logps.dtype == torch.float32
    assert relative_error(logps, exact) < 3 * relative_error(own, exact)
    assert relative_error(gradient(model), exact_gradient) < 1.5 * relative_error(
        own_gradient, exact_gradient
    )


# Three token values make replies that start alike, or of which one is the other's start.
ids = st.lists(st.integers(4, 6), min_size=1, max_size=6)
pairs = st.lists(st.builds(make_pair, ids, ids, ids), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def models():
    return choose_scorer(make_model(), 50)[0], make_model()


@given(pairs=pairs, seed=st.integers(0, 99))
@torch.no_grad()
def test_any_pack_scores_each_pair_as_if_alone(models, pairs, seed):
    scorer, model = models
    rng = np.random.default_rng(seed)

    def partly(reply):
        return Reply(reply.ids, np.append(rng.random(len(reply.ids) - 1) < 0.7, True))

    pairs = [replace(p, chosen=partly(p.chosen), rejected=partly(p.rejected)) for p in pairs]
    expected = own_logps(model, pairs)
    torch.testing.assert_close(by_pair(scorer, pairs), expected, rtol=0, atol=2e-5)
    torch.testing.assert_close(
        by_pair(PlainScorer(model, padding=0.5), pairs), expected, rtol=0, atol=2e-5
    )


def test_each_prompt_is_computed_once_and_only_replies_reach_the_head():
    model, sizes = make_model(), {}
    scorer = choose_scorer(model, 50)[0]
    scorer.chunk = 5
    for name, module in [("layer", model.model.layers[0].mlp), ("head", model.lm_head)]:
        module.register_forward_pre_hook(
            lambda _, args, name=name: sizes.setdefault(name, []).append(args[0].shape[1])
        )
    by_pair(scorer, random_pairs([(26, 4, 4)]))
    assert sizes == {"layer": [26 + 3 + 3], "head": [4, 4]}


@given(st.integers(0, 300), st.integers(1, 600))
def test_pairs_with_one_system_prompt_share_packs_that_stay_in_the_budget(models, shared, budget):
    scorer, pairs = models[0], random_pairs([(4, 5, 3)] * 12)
    pairs = [replace(p, prompt=np.append(np.full(shared, 3, np.int32), p.prompt)) for p in pairs]
    packs = scorer.packs(groups_of(pairs), budget)
    assert sorted(index for members in packs for index in members) == list(range(24))
    for members in packs:
        size = len(pack(select(groups_of(pairs), members), scorer.device).tokens)
        assert len(members) == 2 or size < budget + ALIGNMENT
    assert len(packs) < 12 or budget < 1.25 * shared + 22


@given(pairs=pairs, block=st.sampled_from([2, 5, 256]), area=st.sampled_from([0, 60, 10_000]))
def test_blocked_attention_is_torchs_however_it_is_tiled(pairs, block, area):
    segments = pack(pairs, torch.device("cpu")).segments
    torch.manual_seed(0)
    sizes = [(sum(segments.query_lengths), 4), *[(len(segments.keys), 2)] * 2]
    inputs = [torch.randn(*size, 8, requires_grad=True) for size in sizes]
    with patch.multiple(blocked, BLOCK=block, SMALL_AREA=area, tiles=blocked.tiles.__wrapped__):
        ours = blocked.BlockedAttention.apply(*inputs, segments, 0.3)
        expected = by_segment(None, *inputs, segments, None, 0.3, {})
        upstream = torch.randn_like(ours)
        found = [(x, *torch.autograd.grad(x, inputs, upstream)) for x in (ours, expected)]
    torch.testing.assert_close(*found)
