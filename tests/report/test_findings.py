import pytest

from prefray.report.page.findings import findings
from prefray.report.page.length import length_verdict
from prefray.report.page.read import read_run
from tests.report.folders import ONLINE, make_run, noise, rate, summary, updates

LOST, GREW = "Chosen replies lost probability.", "Replies grew much longer."


@pytest.fixture
def warnings(tmp_path):
    def found(config=(), metrics=(), **changes):
        run = read_run(make_run(tmp_path, config, summary(**changes), metrics=metrics))
        return [finding.headline for finding in findings(run) if finding.warns]

    return found


def test_a_healthy_run_has_no_warning(warnings):
    assert warnings(metrics=updates()) == []


@pytest.mark.parametrize(
    ("config", "reward", "expected"),
    [
        ({}, -0.5, [LOST]),
        ({}, -0.05, []),
        ({"loss": {"length_average": True}}, -0.05, [LOST]),
        ({"reference": {"name": "another"}}, -0.5, []),
        ({"loss": {"type": "simpo"}}, -0.5, []),
        ({"loss": {"type": "simpo"}}, lambda step: -step / 100, [LOST]),
    ],
)
def test_chosen_replies_are_compared_with_the_starting_model(warnings, config, reward, expected):
    assert warnings(config, updates(rewards__chosen=reward)) == expected


@pytest.mark.parametrize(("gain", "expected"), [(2, [GREW]), (0.2, []), (-0.5, [])])
def test_replies_that_grow_much_longer_are_warned_of(warnings, gain, expected):
    assert warnings(ONLINE, updates(online__length=lambda step: 20 + gain * step)) == expected


def test_growth_on_held_out_prompts_counts_in_an_offline_run_too(warnings):
    assert warnings(eval={"start_length": 20, "length": 45}) == [GREW]


@pytest.mark.parametrize(("pairs", "expected"), [(2000, ["Held-out accuracy fell."]), (20, [])])
def test_a_fall_in_accuracy_is_warned_of_only_beyond_chance(warnings, pairs, expected):
    metrics = updates(10, eval__accuracy=lambda step: 0.9 - step / 100, eval__pairs=pairs)
    assert warnings(metrics=metrics) == expected


@pytest.mark.parametrize(
    ("share", "determined", "expected"),
    [(0.51, True, "None found"), (0.51, False, "Not determined"), (0.27, True, "Shorter wins")],
)
def test_length_bias_is_denied_only_on_evidence(tmp_path, share, determined, expected):
    found = summary()
    found["data"]["chosen_longer"], found["noise"]["length"]["determined"] = share, determined
    assert length_verdict(read_run(make_run(tmp_path, (), found))).brief == expected


def test_length_bias_is_a_warning_unless_it_was_corrected(warnings):
    biased = noise(favours="longer")
    assert warnings(noise=biased) == ["The labels favour longer replies."]
    biased["length"]["offset"] = 0.4
    assert warnings(noise=biased) == []


@pytest.mark.parametrize(
    ("worst", "expected"), [(0.7, ["1 annotator is mostly wrong."]), (0.4, [])]
)
def test_an_annotator_who_is_mostly_wrong_is_warned_of(warnings, worst, expected):
    rates = [{"name": "ann", **rate(worst)}, {"name": "bob", **rate(0.1)}]
    assert warnings(noise=noise(annotators={"differ": True, "rates": rates})) == expected
