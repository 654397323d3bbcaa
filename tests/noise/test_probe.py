import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.noise import probe
from prefray.noise.labels import Labels
from prefray.noise.opinion import Opinion
from tests.noise.helpers import linear, pairset


def refitted(features, targets, weights, units, penalty):
    """Each unit's margins, from a ridge that is solved anew without it."""
    scaled = features / np.sqrt(np.mean(weights[:, None] * features**2, axis=0))
    margins, width = np.zeros(len(units)), features.shape[1]
    for unit in set(units):
        x, w, y = (values[units != unit] for values in (scaled, weights, targets))
        solution = np.linalg.solve(x.T * w @ x + penalty * width * np.eye(width), x.T * w @ y)
        margins[units == unit] = scaled[units == unit] @ solution
    return margins


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 12), st.integers(0, 99))
def test_margins_are_those_of_a_fit_without_the_unit_at_the_best_penalty(units, width, seed):
    rng, units = np.random.default_rng(seed), np.array(units)
    features = (rng.normal(0.5, 1, (len(units), width)) * rng.uniform(0.1, 99, width)).astype("f")
    targets, weights = rng.choice([1, 0.5, 0], len(units)), rng.uniform(0.1, 1, len(units))
    tried = [refitted(features, targets, weights, units, penalty) for penalty in probe.PENALTIES]
    found = probe.held_out_margins(features.__getitem__, targets, units, weights)
    assert min(np.abs(found - margins).max() for margins in tried) < 1e-2
    errors = [weights @ (margins - targets) ** 2 for margins in [found, *tried]]
    assert errors[0] == pytest.approx(min(errors[1:]), rel=1e-2, abs=1e-3)


def test_no_more_than_a_chunk_of_features_is_asked_for_and_a_large_unit_is_held_out(monkeypatch):
    monkeypatch.setattr(probe, "CHUNK_PAIRS", 100)
    (features, _), asked = linear(0, 1000), []
    units = np.where(np.arange(1000) < 80, -1, np.arange(1000))

    def margins(targets):
        read = lambda pairs: asked.append(len(pairs)) or features[pairs]  # noqa: E731
        return probe.held_out_margins(read, targets, units, np.ones(1000))

    monkeypatch.setattr(probe, "PENALTIES", np.array([1.0]))
    np.testing.assert_allclose(
        margins(np.ones(1000))[:80], margins(np.sign(units + 0.5))[:80], atol=1e-5
    )
    assert max(asked) <= 100


def opinion_of(features, **columns):
    opinion = Opinion(pairset(len(features), **columns))
    opinion.form(features.__getitem__, np.ones(len(features), bool))
    return opinion


@pytest.mark.parametrize("rate", [0, 0.1, 0.3])
def test_it_finds_the_flip_rate(rate):
    estimate = opinion_of(linear(rate)[0]).findings.estimate
    assert estimate.determined and estimate.epsilon == pytest.approx(rate, abs=0.03)


@pytest.mark.parametrize("template", [False, True])
def test_repeats_neither_leak_nor_count_twice(template):
    features, ids = linear(0.5, 300, width=200)[0], np.tile(np.arange(300), 4)
    keys = {"prompt_key": ids * (not template), "chosen_key": 2 * ids, "rejected_key": 2 * ids + 1}
    opinion = opinion_of(features[ids], **keys)
    assert np.mean(opinion.scaled > 0) < 0.6
    assert opinion.findings.estimate.pairs == 300 and not opinion.findings.rates.any()


def test_the_pairs_of_a_ranking_count_as_one_fewer_than_its_replies():
    better, worse = np.triu_indices(5, 1)
    labels = Labels.of(pairset(10, prompt_key=[7] * 10, chosen_key=better, rejected_key=worse))
    assert (len(set(labels.units)), labels.independence.sum()) == (1, pytest.approx(4))


def test_features_that_are_all_alike_give_no_opinion():
    opinion = opinion_of(np.zeros((50, 4), np.float32))
    assert not opinion.scaled.any() and opinion.findings.estimate.pairs == 0
