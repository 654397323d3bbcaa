import re

import pytest

from prefray import PrefrayError
from tests.helpers import assistant, prepare, user


def nested(depth):
    return [nested(depth - 1)] if depth else []


PLAIN = {"prompt": "Q", "chosen": "a", "rejected": "b"}
VOTED = {"prompt": "Q", "response_a": "a", "response_b": "b"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"prompt": "Q", "chosen": "a", "rejcted": "b"},
            "it has no rejected: its columns are prompt, chosen, rejcted",
        ),
        ({"prompt": "Q", "response_a": "a", "response_b": "b", "vote": 1}, "data.columns.votes"),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "2 replies and 1 scores"),
        ({"prompt": "Q", "responses": ["a"] * 65, "scores": [1] * 65}, "over the limit of 64"),
        (
            PLAIN | {"prompt": [user([{"type": "image_url", "image_url": "x"}])]},
            "trains on text only",
        ),
        (PLAIN | {"context": "A passage."}, "the column context could be the prompt too"),
        (PLAIN | {"images": ["cat.png"]}, "trains on text only"),
        (PLAIN | {"prompt": [{"role": "narrator", "content": "Q"}]}, "unknown role 'narrator'"),
        (PLAIN | {"chosen": ["a"]}, "should hold messages"),
        (PLAIN | {"chosen": "\ud83d"}, "surrogate"),
        (PLAIN | {"Chosen ": "c"}, "the column chosen is there twice"),
        (PLAIN | {"soft_label": 2}, "soft_label should be from 0 to 1"),
        (PLAIN | {"weight": -1}, "weight should be from 0"),
        (PLAIN | {"weight": "1,500"}, "weight should be a number"),
        (PLAIN | {"notes": nested(70)}, "nested over the limit of 64"),
        (PLAIN | {"chosen": "a" * 9_000_000}, "over the limit of 8,388,608 characters"),
        ({"prompt": "Q", "response_a": "a", "response_b": "b", "pick": "a"}, "data.columns.vote"),
        ({"prompt": "Q", "answers": ["a", "b"]}, "data.columns.scores"),
        (PLAIN | {"chosen": [assistant("a") | {"weight": 0.5}]}, "a weight of 0 or 1"),
        (VOTED | {"vote": "b", "soft_label": 0.9}, "favour the other reply"),
        (VOTED | {"vote": "a", "soft_label": 0.1}, "favour the other reply"),
        ({"prompt": "Q", "responses": [*"abc"], "scores": [3, 1, 2], "soft_label": 0.9}, "favour"),
        ("text", "a row should be an object"),
    ],
    ids=range(23),
)
def test_a_broken_or_ambiguous_row_is_named(row, message):
    with pytest.raises(PrefrayError, match=f"train_data, row 1: .*{re.escape(message)}"):
        prepare([PLAIN, row])


def test_a_soft_label_refines_the_vote_that_it_agrees_with():
    (pair,), _ = prepare([VOTED | {"vote": "b", "soft_label": 0.25}])
    (plain,), _ = prepare([PLAIN])
    assert (pair.label, pair.chosen.ids.tolist()) == (0.75, plain.rejected.ids.tolist())
