"""Pairs that share a prompt and replies, as ranked rows and online samples give them."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from prefray.data.pairs import families
from prefray.model.probe import choose_scorer
from prefray.model.span import span
from tests.helpers import gradient, make_model, make_pair, own_logps, random_pairs, relative_error

tokens = st.lists(st.integers(4, 6), min_size=1, max_size=5).map(tuple)
rows = st.lists(
    st.tuples(tokens, st.lists(tokens, min_size=2, max_size=4, unique=True)), min_size=1, max_size=3
)
SCORER, _ = choose_scorer(make_model(), 1024)
ORACLE = make_model()


@given(rows, st.randoms())
def test_sharing_changes_neither_scores_nor_gradients(rows, random):
    pairs = [
        make_pair(prompt, *two, row=row)
        for row, (prompt, replies) in enumerate(rows)
        for two in itertools.permutations(replies, 2)
    ]
    random.shuffle(pairs)
    results = []
    for model, scores in [(SCORER.model, SCORER(pairs)), (ORACLE, own_logps(ORACLE, pairs))]:
        model.zero_grad()
        (scores * torch.arange(1, 1 + scores.numel()).view(-1, 2)).sum().backward()
        results.append((scores, gradient(model)))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-5, atol=1e-5)
    assert relative_error(results[0][1], results[1][1]) < 1e-4


def test_the_prompt_and_each_reply_go_through_the_model_once():
    replies = [[first] * 17 for first in range(5, 9)]
    pairs = [make_pair([4] * 32, *two) for two in itertools.combinations(replies, 2)]
    seen = []
    hook = SCORER.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: seen.append(inputs[0].numel())
    )
    with hook:
        SCORER(pairs)
    assert seen == [32 + 4 * 16] == [SCORER.cost(family) for family in families(pairs)]
    assert SCORER.packs(pairs, budget=96) == [list(range(6))]
    assert len(SCORER.packs(pairs, budget=95)) == 6


def test_a_model_laid_over_two_devices_scores_as_on_one():
    """Without GPUs this checks the hooks, and not the copies."""
    model, pairs = make_model(), random_pairs([(9, 5, 7), (3, 8, 2)])
    span(model, [torch.device("cpu", 0), torch.device("cpu", 1)])
    scorer, why_plain = choose_scorer(model, 1024)
    assert why_plain is None
    torch.testing.assert_close(scorer(pairs), own_logps(ORACLE, pairs))
