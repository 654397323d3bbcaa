"""The token cache."""

import random

import pyarrow as pa

from prefray.data import store

TABLE = pa.table({"ids": list(range(1, 5000))})


def stored(cache, key="a"):
    """The table, and whether it had to be made."""
    made = []

    def write(path):
        made.append(path)
        with pa.ipc.new_file(path, TABLE.schema) as writer:
            writer.write_table(TABLE)

    return store.stored_table(cache, lambda: key, write), bool(made)


def test_a_table_with_any_block_zeroed_is_made_again(tmp_path):
    assert [stored(tmp_path)[1], stored(tmp_path)[1]] == [True, False]
    rng = random.Random(0)
    for _ in range(20):
        (path,) = tmp_path.glob("tokens/*")
        with path.open("r+b") as file:
            file.seek(rng.randrange(path.stat().st_size - 4096))
            file.write(bytes(rng.choice([64, 4096])))
        assert stored(tmp_path) == (TABLE, True)


def test_pruning_spares_files_that_are_not_the_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 1)
    monkeypatch.setattr(store, "ABANDONED_SECONDS", -60)
    stored(tmp_path)
    for name in ("train.arrow", "download.partial"):
        (tmp_path / "tokens" / name).write_text("mine")
    stored(tmp_path, "b")
    names = sorted(path.name.split("-")[0] for path in tmp_path.glob("tokens/*"))
    assert names == ["b", "download.partial", "train.arrow"]
