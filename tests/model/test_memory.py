import pytest
import torch

from prefray.model import memory
from prefray.model.memory import MemoryPlan, TokenBytes, choose_plan
from prefray.model.oom import is_out_of_memory
from prefray.model.probe import choose_scorer
from tests.helpers import make_model

NEEDS = TokenBytes(kept=700, recomputed=70)


@pytest.mark.parametrize(
    ("spare", "longest", "tokens", "recompute", "expected"),
    [
        (1e12, 500, None, None, MemoryPlan(16384, False)),
        (4.0005e6, 500, None, None, MemoryPlan(4000, False)),
        (1.00005e6, 500, None, None, MemoryPlan(10000, True)),
        (4e6, 5000, None, None, MemoryPlan(16384, True)),
        (4e6, 500, 8000, None, MemoryPlan(8000, True)),
        (1.0005e6, 500, None, False, MemoryPlan(1000, False)),
        (-1, 500, None, None, MemoryPlan(1, True)),
    ],
)
def test_the_plan_follows_the_memory_and_the_user(spare, longest, tokens, recompute, expected):
    assert choose_plan(spare, NEEDS, longest, "cuda", tokens, recompute) == expected


def test_the_estimate_from_shapes_is_near_the_measurement():
    model = make_model(num_hidden_layers=6, hidden_size=128, intermediate_size=384).bfloat16()
    measured = memory.measure(choose_scorer(model, 50)[0])
    assert memory.estimate_token_bytes(model, 2).kept == pytest.approx(measured.kept, rel=0.3)
    assert measured.recomputed < measured.kept / 2


@pytest.mark.parametrize(("limit", "room"), [("1000\n", 600), ("max\n", float("inf"))])
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, limit, room):
    (tmp_path / "memory.max").write_text(limit)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    assert memory.container_room(tmp_path) == room


def test_a_real_failure_to_allocate_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("shapes differ"))
