from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from prefray.cluster import weights
from prefray.cluster.routes import routes
from prefray.cluster.weights import WeightLink, send


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as threads:
        yield threads


def linked(pool, members):
    store = dist.HashStore()
    return list(pool.map(lambda member: WeightLink(store, "gloo", member, members), range(members)))


def groups():
    torch.manual_seed(0)
    layers = [{f"{n}.matrix": torch.randn(7, 9).T, f"{n}.norm": torch.randn(3)} for n in range(6)]
    return [{"embedding": torch.randn(50, 9)}, *layers, {"count": torch.tensor(5)}]


def test_every_receiver_gets_every_tensor_in_bounded_buckets(pool, monkeypatch):
    monkeypatch.setitem(weights.BUCKET_BYTES, "cpu", 600)
    sender, *receivers = linked(pool, 3)
    expected = {k: w.bfloat16() if w.ndim > 1 else w for g in groups() for k, w in g.items()}
    for _ in range(2):
        received = [pool.submit(lambda link: list(link.receive()), link) for link in receivers]
        send([sender], groups(), torch.bfloat16)
        for buckets in (future.result() for future in received):
            assert [len(bucket) for bucket in buckets] == [1, 4, 4, 5]
            whole = {name: weight for bucket in buckets for name, weight in bucket.items()}
            torch.testing.assert_close(whole, expected, rtol=0, atol=0)


def test_a_rank_goes_through_all_its_weights_though_its_receiver_is_gone(pool, monkeypatch):
    monkeypatch.setitem(weights.BUCKET_BYTES, "cpu", 1)
    links, remaining = linked(pool, 2), iter(groups())
    del links[1]
    send(links, remaining, torch.float32)
    assert next(remaining, None) is None


def test_a_generator_gets_the_weights_from_the_nearest_place():
    assert routes([None, None], [None, None]) == [("gloo", 0, [0, 1])]
    assert routes(["a", "b"], ["c", "b", "d"]) == [("nccl", 0, [0, 2]), ("ipc", 1, [1])]


GPUS = st.sampled_from([None, *"abcd"])


@given(st.lists(GPUS, min_size=1, max_size=3), st.lists(GPUS, min_size=1, max_size=5))
def test_each_generator_has_one_route_that_its_carrier_can_serve(ranks, generators):
    found = routes(ranks, generators)
    assert sorted(n for route in found for n in route.generators) == list(range(len(generators)))
    for transport, rank, members in found:
        gpus = [ranks[rank], *(generators[member] for member in members)]
        assert transport != "ipc" or len(members) == 1
        if transport != "gloo":
            assert None not in gpus and len(set(gpus)) == (1 if transport == "ipc" else len(gpus))
