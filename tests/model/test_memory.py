import pytest
import torch

from prefray.config import TrainerConfig
from prefray.model import memory
from prefray.model.memory import MemoryPlan, choose_plan
from prefray.model.oom import is_out_of_memory


def peak(plan):
    return (
        memory.USABLE
        * plan.tokens_per_pack
        * (7 if plan.offload else 70 if plan.recompute else 700)
    )


@pytest.mark.parametrize(
    ("spare", "longest", "tokens", "recompute", "expected"),
    [
        (1e12, 500, None, None, MemoryPlan(16384, False)),
        (2.8001e6, 500, None, None, MemoryPlan(4000, False)),
        (7.0001e5, 500, None, None, MemoryPlan(10000, True)),
        (2.8e6, 5000, None, None, MemoryPlan(16384, True)),
        (2.8e6, 64000, None, None, MemoryPlan(16384, True, True)),
        (2.8e6, 500, 8000, None, MemoryPlan(8000, True)),
        (7.0001e5, 500, None, False, MemoryPlan(1000, False)),
        (-1, 500, None, None, MemoryPlan(1, True, True)),
    ],
)
def test_the_plan_follows_the_memory_and_the_user(spare, longest, tokens, recompute, expected):
    asked = TrainerConfig(tokens_per_pack=tokens, recompute=recompute)
    assert choose_plan(spare, peak, longest, "cuda", asked) == expected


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
