import torch
from hypothesis import given
from hypothesis import strategies as st

from prefray.model.pack import ALIGNMENT, pack, spread
from tests.helpers import make_pair


def test_the_rejected_reply_branches_off_where_it_first_differs():
    packed = pack([make_pair([1, 2], [3, 4, 5, 9], [3, 6, 7, 9])], torch.device("cpu"))
    assert packed.tokens.tolist()[:7] == [1, 2, 3, 4, 5, 6, 7]
    assert packed.segments.positions.tolist()[:7] == [0, 1, 2, 3, 4, 3, 4]
    assert packed.segments.keys.tolist()[:10] == [0, 1, 2, 3, 4, 0, 1, 2, 5, 6]
    assert packed.sources.tolist() == [1, 2, 3, 4, 1, 2, 5, 6]
    assert len(packed.tokens) == ALIGNMENT


ids = st.lists(st.integers(4, 6), min_size=1, max_size=6)


@given(st.lists(st.builds(make_pair, ids, ids, ids), min_size=1, max_size=6))
def test_every_start_that_sequences_share_is_there_once(pairs):
    rows = [(*pair.prompt, *reply.ids[:-1]) for pair in pairs for reply in pair.replies]
    starts = {row[: end + 1] for row in rows for end in range(len(row))}
    assert len(pack(pairs, torch.device("cpu")).tokens) == len(starts) + -len(starts) % ALIGNMENT


@given(st.lists(st.integers(1, 150), min_size=1, max_size=40), st.integers(1, 400))
def test_every_pair_is_in_one_pack_within_the_budget_or_alone(costs, budget):
    packs = spread(costs, budget)
    assert sorted(index for members in packs for index in members) == list(range(len(costs)))
    assert all(packs)
    assert all(len(members) == 1 or sum(costs[i] for i in members) <= budget for members in packs)


def test_a_batch_is_spread_evenly_over_the_fewest_packs():
    assert sorted(map(len, spread([10] * 12, 100))) == [6, 6]


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=40), st.integers(1, 100), st.integers(1, 5)
)
def test_every_rank_gets_as_many_packs_and_about_as_much_work(costs, budget, ranks):
    packs = spread(costs, budget, ranks)
    assert sorted(index for members in packs for index in members) == list(range(len(costs)))
    assert len(packs) % ranks == 0
    loads = [sum(costs[index] for index in members) for members in packs]
    assert all(
        load <= budget or len(members) == 1 for load, members in zip(loads, packs, strict=True)
    )
    work = [sum(loads[rank::ranks]) for rank in range(ranks)]
    assert max(work) - min(work) <= loads[0] - loads[-1] <= max(costs)
