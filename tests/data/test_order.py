from collections import Counter
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray import load_config
from prefray.spec.run import order_of


def batches(sources, *overrides, rows=None):
    config = load_config({"output": "o", "model": {"name": "m"}}, overrides)
    columns = {"source": np.array(sources), "row": np.array(rows or range(len(sources)))}
    pairs = MagicMock(column=columns.get, __len__=lambda _: len(sources))
    return [batch.tolist() for batch in order_of(pairs, config)]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=9), st.integers(1, 4))
def test_a_batch_of_rows_has_all_their_pairs(sizes, size):
    rows = np.repeat(np.arange(len(sizes)) * 2, sizes).tolist()
    found = batches([0] * len(rows), "train.batch_unit=row", f"train.batch_size={size}", rows=rows)
    assert sorted(np.concatenate(found)) == list(range(len(rows)))
    counts = [len({rows[index] for index in batch}) for batch in found]
    assert sum(counts) == len(sizes) and set(counts[:-1]) <= {size}


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 3))
def test_each_epoch_has_each_pair_once(count, size, epochs):
    found = batches([0] * count, f"train.batch_size={size}", f"train.epochs={epochs}")
    assert len(found) == epochs * -(-count // size)
    for epoch in np.concatenate(found).reshape(epochs, count):
        assert sorted(epoch) == list(range(count))


def test_the_seed_alone_decides_the_order():
    first, second = batches([0] * 20, "train.epochs=2")
    assert first != second
    assert batches([0] * 20) == [first] != batches([0] * 20, "seed=1")
    assert batches([0] * 20, "data.shuffle=false") == [list(range(20))]


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("", 3),
        ("train.max_steps=7", 7),
        ("train.max_steps=7 train.epochs=2", 6),
        ("train.max_steps=2 train.epochs=2", 2),
    ],
)
def test_a_run_ends_at_the_first_limit_that_is_set(overrides, steps):
    assert len(batches([0] * 10, "train.batch_size=4", *overrides.split())) == steps


def test_weights_set_each_sources_share_and_no_pair_is_starved():
    sources = [0] * 36 + [1] * 4
    mix = "data.train=[{path: a, weight: 1}, {path: b, weight: 3}]"
    found = batches(sources, mix, "train.batch_size=8", "train.epochs=18")
    assert {sum(sources[index] for index in batch) for batch in found} == {6}
    counts = Counter(index for batch in found for index in batch)
    assert [counts[index] for index in range(40)] == [5] * 36 + [135] * 4
