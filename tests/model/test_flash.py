"""The CUDA path's packing and indexing, on a CPU.

torch's flash operator has no CPU kernel, so these tests register one that does what the operator
is documented to do. prefray's call, torch's schema and derivative, and the compiler are real.
"""

import pytest
import torch

from prefray.data.pairs import batch_of
from prefray.model import attention
from prefray.model.memory import MemoryPlan
from prefray.model.probe import choose_scorer
from prefray.spec.models import locate_policy
from tests.helpers import (
    by_pair,
    gradient,
    groups_of,
    make_model,
    make_trainer,
    own_logps,
    random_pairs,
    relative_error,
)


def reference_attention(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, *, scale,
                        window_size_left=None, window_size_right=None):  # fmt: skip
    assert q_starts.dtype == k_starts.dtype == torch.int32
    assert (q_starts[-1], k_starts[-1]) == (len(q), len(k))
    assert (q_starts.diff().max(), k_starts.diff().max()) == (max_q, max_k)
    assert causal
    assert window_size_right in (None, 0)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    outputs = []
    for a, b, c, d in zip(q_starts, q_starts[1:], k_starts, k_starts[1:], strict=False):
        # The last query lines up with the last key.
        distance = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        hidden = (distance < 0) | (
            distance > (max_k if window_size_left is None else window_size_left)
        )
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
    return torch.cat(outputs)


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []

    # `layout` is the six arguments from `q_starts` to `causal`, then some that do not matter here.
    def forward(q, k, v, *layout, **options):
        calls.append(len(q))
        output = torch.empty_like(q).copy_(reference_attention(q, k, v, *layout[:6], **options))
        state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
        return output, torch.zeros(q.shape[1], len(q)), *state, q.new_empty(0)

    def backward(grad, q, k, v, out, lse, *layout, **options):
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            output = reference_attention(*inputs, *layout[:6], **options)
            grads = torch.autograd.grad(output, inputs, grad)
        return tuple(torch.empty_like(x).copy_(g) for x, g in zip((q, k, v), grads, strict=True))

    monkeypatch.setattr(attention, "has_flash", lambda query, value: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
    torch._dynamo.reset()


def assert_matches_own_forward(scorer, settings, pairs):
    model = make_model("mistral", **settings)
    weights = torch.linspace(-1, 1, 2 * len(pairs)).view(-1, 2)
    scorer.model.zero_grad()
    logps, expected = by_pair(scorer, pairs), own_logps(model, pairs)
    (logps * weights).sum().backward()
    (expected * weights).sum().backward()
    torch.testing.assert_close(logps, expected, rtol=1e-6, atol=1e-4)
    assert relative_error(gradient(scorer.model), gradient(model)) < 1e-4


@pytest.mark.parametrize("window", [4096, 20])
def test_one_flash_call_a_layer_gives_the_models_own_scores(flash_calls, window):
    settings = {"sliding_window": window}
    scorer, reason = choose_scorer(make_model("mistral", **settings), 50)
    flash_calls.clear()
    assert reason is None
    assert_matches_own_forward(
        scorer, settings, random_pairs([(30, 20, 14), (1, 1, 1), (11, 36, 33)])
    )
    assert len(flash_calls) == 2


@pytest.fixture
def traced_whole(flash_calls, monkeypatch):
    """Tracing is what prefray's code can break. Generating kernels would need a C++ compiler."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, options, **rest: compile_(f, backend="aot_eager", fullgraph=True, **rest),
    )


def test_qlora_compiles_for_long_rows_and_with_its_adapter_off(traced_whole, config):
    settings, pairs = config("model.lora={}", "model.quantize=nf4"), random_pairs([(30, 20, 14)])
    plain, compiled = (
        make_trainer(locate_policy(settings), "fp32", 64, settings) for _ in range(2)
    )
    compiled.scorer.compile()
    compiled.set_plan(MemoryPlan(64, True, True))
    arguments = batch_of(pairs), by_pair(plain.score, pairs), 1e-2
    for _ in range(2):
        assert compiled.step(*arguments).metrics == pytest.approx(
            plain.step(*arguments).metrics, rel=1e-3, abs=1e-5
        )
    assert compiled.read_base(groups_of(pairs))[:, 0] == pytest.approx(arguments[1][0])
    assert compiled.path() == ("flash", 2, 2, None)


@pytest.mark.parametrize("recompute", [False, True])
def test_all_layers_and_packs_share_their_compiled_graphs(traced_whole, recompute):
    from torch._dynamo.utils import counters

    scorer = choose_scorer(make_model("mistral"), 50)[0]
    scorer.compile()
    if recompute:
        scorer.recompute_activations()
    counters.clear()
    for lengths in [
        [(30, 20, 14), (11, 36, 33)],
        [(9, 9, 40), (5, 7, 3), (40, 2, 3)],
        [(50, 17, 8)],
    ]:
        assert_matches_own_forward(scorer, {}, random_pairs(lengths))
    assert counters["stats"]["unique_graphs"] == 3  # The last layer's, the others' and the head's.
    assert scorer.path() == ("flash", 2, 2, None)
