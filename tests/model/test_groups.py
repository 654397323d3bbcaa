"""Groups of replies to one prompt, as ranked rows and online samples give them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from prefray.data.groups import Group, Reply, select
from prefray.data.pairs import batch_of, pairs_in
from prefray.model.probe import choose_scorer
from prefray.model.score import PackedScorer, PlainScorer
from prefray.model.span import span
from tests.helpers import (
    by_pair,
    gradient,
    make_model,
    make_pair,
    own_logps,
    random_pairs,
    relative_error,
)

tokens = st.lists(st.integers(4, 6), min_size=1, max_size=5).map(tuple)
rows = st.lists(
    st.tuples(tokens, st.lists(tokens, min_size=2, max_size=4, unique=True)), min_size=1, max_size=3
)
SCORER, _ = choose_scorer(make_model(), 1024)
ORACLE = make_model()


def all_pairs(rows):
    return [
        make_pair(prompt, *two, row=row)
        for row, (prompt, replies) in enumerate(rows)
        for two in itertools.permutations(replies, 2)
    ]


@given(rows, st.randoms())
def test_sharing_changes_neither_scores_nor_gradients(rows, random):
    random.shuffle(pairs := all_pairs(rows))
    batch, results = batch_of(pairs), []
    shared = SCORER(batch.groups)[batch.reply_numbers]
    for model, scores in [(SCORER.model, shared), (ORACLE, own_logps(ORACLE, pairs))]:
        model.zero_grad()
        (scores * torch.arange(1, 1 + scores.numel()).view(-1, 2)).sum().backward()
        results.append((scores, gradient(model)))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-5, atol=1e-5)
    assert relative_error(results[0][1], results[1][1]) < 1e-4


@given(rows, st.randoms())
def test_a_batch_holds_each_reply_once_and_gives_its_pairs_back(rows, random):
    random.shuffle(pairs := all_pairs(rows))
    batch, some = batch_of(pairs), random.sample(range(len(pairs)), 2)
    assert len(batch.replies) == sum(len(replies) for _, replies in rows)
    assert repr(pairs_in(batch + batch.take(some))) == repr(pairs + [pairs[i] for i in some])


def test_only_the_same_row_prompt_tokens_and_mask_are_shared():
    pair = make_pair([4], [5, 6], [7])
    masked = Reply(pair.chosen.ids, np.array([False, True]))
    others = [make_pair([4], [5, 6], [7], row=1), make_pair([8], [5, 6], [7])]
    batch = batch_of([pair, replace(pair, chosen=masked), *others])
    assert batch.reply_numbers.tolist() == [[0, 1], [2, 1], [3, 4], [5, 6]]
    assert (batch.lengths.tolist()[:2], batch.rows) == ([[2, 1], [1, 1]], [0, 0, 1, 0])


@pytest.mark.parametrize("count", [2, 8, 64])
def test_the_prompt_and_each_reply_go_through_the_model_once(count):
    replies = [[first] * 17 for first in range(5, 5 + count)]
    groups, seen = batch_of(all_pairs([([4] * 32, replies)])).groups, []
    hook = SCORER.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: seen.append(inputs[0].numel())
    )
    with hook:
        SCORER(groups)
    assert seen == [32 + count * 16] == list(map(SCORER.cost, groups))
    assert SCORER.packs(groups, budget=seen[0]) == [list(range(count))]


@given(st.integers(1, 40), st.integers(1, 400))
def test_a_group_that_does_not_fit_is_split_into_packs_that_do(count, budget):
    replies = [Reply(np.full(9, 5 + n, np.int32), np.ones(9, bool)) for n in range(count)]
    groups = [Group(0, np.full(20, 4, np.int32), replies)]
    packs = SCORER.packs(groups, budget)
    assert sorted(itertools.chain(*packs)) == list(range(count))
    for numbers in packs:
        size = 20 + 8 * len(numbers)
        assert size <= budget or len(numbers) <= 2
        assert sum(len(group.replies) for group in select(groups, numbers)) == len(numbers)


@pytest.mark.parametrize(("family", "path"), [("llama", PackedScorer), ("bloom", PlainScorer)])
def test_a_reward_head_scores_each_reply_as_the_classifier_does(family, path):
    def classifier():
        config = make_model(family, num_labels=1).config
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_config(config).eval()

    model, oracle, pairs = classifier(), classifier(), random_pairs([(9, 5, 7), (3, 1, 2)])
    scorer, _ = choose_scorer(model, 1024)
    sequences = [np.concatenate([p.prompt, reply.ids]) for p in pairs for reply in p.replies]
    expected = torch.cat([oracle(torch.tensor(ids)[None].long()).logits[0] for ids in sequences])
    rewards = by_pair(scorer, pairs).ravel()
    for scores in (rewards, expected):
        (scores * torch.arange(1, 5)).sum().backward()
    assert type(scorer) is path
    torch.testing.assert_close(rewards, expected)
    assert relative_error(gradient(model), gradient(oracle)) < 1e-4


def test_a_model_laid_over_two_devices_scores_as_on_one(monkeypatch):
    """Without GPUs this checks the hooks, and not the copies."""
    model, pairs, moves = make_model(), random_pairs([(9, 5, 7), (3, 8, 2)]), []
    monkeypatch.setattr("prefray.model.span.moved", lambda x, to: moves.append(to.index) or x)
    span(model, [torch.device("cpu", 0), torch.device("cpu", 1)])
    scorer, why_plain = choose_scorer(model, 1024)
    assert why_plain is None
    torch.testing.assert_close(by_pair(scorer, pairs), own_logps(ORACLE, pairs))
    assert moves[-3:] == [0, 1, 0]
