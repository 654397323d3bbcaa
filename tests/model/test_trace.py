"""The traced memory of a pack, against torch's own count for the whole model."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from prefray.model import attention
from prefray.model.memory import MemoryPlan
from prefray.model.probe import probe_groups
from prefray.model.score import PackedScorer
from prefray.model.trace import Activations
from tests.helpers import make_model

SHAPE = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "head_dim": 32}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 64},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def allocated_peak(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return (
        torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
        .cumsum(0)
        .max()
        .item()
    )


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_within_15_percent_of_what_an_update_allocates(family, recompute, monkeypatch):
    model, tokens = make_model(family, **SHAPE | FAMILIES[family]).bfloat16(), 512
    model.set_attn_implementation(attention.NAME)
    scorer = PackedScorer(model)
    if recompute:
        scorer.recompute_activations()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", None))
    with monkeypatch.context() as patched:  # Like flash and FlexAttention, it keeps no scores.
        patched.setattr(attention, "choose_kernel", lambda *_: "sdpa")
        patched.setattr(attention, "SCORE_MODIFIERS", ())
        groups = probe_groups(model, [(1, tokens // 2, tokens // 2)])
        real = allocated_peak(lambda: scorer(groups).sum().backward())
    with torch.device("meta"):
        shapes = make_model(family, **SHAPE | FAMILIES[family]).bfloat16()
    assert Activations(shapes).traced(MemoryPlan(tokens, recompute)) == pytest.approx(
        real, rel=0.15
    )


def test_offloading_leaves_a_peak_that_does_not_grow_with_depth_and_is_linear_in_length():
    def peak(layers, tokens, offload=True):
        with torch.device("meta"):
            model = make_model(**SHAPE | {"num_hidden_layers": layers}).bfloat16()
        return Activations(model).traced(MemoryPlan(tokens, True, offload))

    assert peak(64, 20_000) == pytest.approx(peak(4, 20_000), rel=0.02)
    assert peak(4, 200_000) < 10.1 * peak(4, 20_000) < 10.1 * peak(4, 20_000, offload=False) / 1.3
