import numpy as np
import pytest

from prefray.noise.labels import MOST_ANNOTATORS
from tests.noise.helpers import COUNT, advised, simulated


def annotated(rates, *overrides, seed=0):
    who = np.arange(COUNT) % len(rates)
    margins, _ = simulated(np.array(rates)[who], seed)
    return advised(margins, *overrides, annotator=[f"a{i}" for i in who])


def test_each_annotator_gets_a_rate_even_one_who_is_mostly_wrong():
    truth = {"a0": 0.02, "a1": 0.1, "a2": 0.1, "a3": 0.3, "a4": 0.8}
    found = annotated(list(truth.values())).summary()["annotators"]
    assert found["differ"]
    assert found["rates"][0]["name"] == "a4"
    for rate in found["rates"]:
        assert rate["epsilon"] == pytest.approx(truth[rate["name"]], abs=0.04)
        assert rate["low"] <= rate["epsilon"] <= rate["high"] < rate["low"] + 0.12


@pytest.mark.parametrize("count", [2, 10, 200])
@pytest.mark.parametrize("rate", [0, 0.2])
def test_annotators_who_are_alike_are_pooled(count, rate):
    noise = annotated([rate] * count)
    assert not noise.summary()["annotators"]["differ"]
    assert len(set(noise.findings.rates)) == 1


def test_auto_doubts_each_label_by_the_least_rate_that_its_annotator_can_have():
    noise = annotated([0, 0.35, 0.85])
    doubt = noise.guide(np.arange(3), []).doubt
    rates = 1 / (1 + np.exp(doubt.log_odds - noise.log_odds(np.arange(3))))
    assert rates == pytest.approx([0, 0.33, 0.83], abs=0.03)


def test_a_named_loss_reports_annotators_and_weighs_none():
    noise = annotated([0.05, 0.05, 0.85], "loss.type=dpo")
    assert noise.summary()["annotators"]["differ"]
    assert noise.guide(np.arange(3), []).doubt is None


def test_an_id_for_every_row_is_bounded():
    found = annotated([0.1] * COUNT, "loss.type=dpo").summary()["annotators"]
    assert (found["differ"], len(found["rates"])) == (False, MOST_ANNOTATORS)
