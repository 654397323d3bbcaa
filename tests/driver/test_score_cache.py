import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np

from prefray.data.groups import Reply
from prefray.driver import score_cache as module
from prefray.driver.score_cache import ScoreCache
from tests.helpers import make_pair, random_pairs

PAIR = make_pair([1, 2], [3, 4], [5])
SCORES = np.array([-1.5, -2.25], np.float32)


def get(cache, pair):
    """The scores of both replies, or None."""
    found = cache.get([pair])
    return None if np.isnan(found).any() else found.tolist()


def test_scores_are_found_by_content_alone(tmp_path):
    ScoreCache(tmp_path, "a").put([PAIR], SCORES)
    cache = ScoreCache(tmp_path, "a")
    assert get(cache, replace(PAIR, row=9, label=0.6)) == [-1.5, -2.25]
    assert get(cache, make_pair([1, 2], [5], [3, 4])) == [-2.25, -1.5]
    assert get(cache, make_pair([1], [2, 3, 4], [2, 5])) is None
    assert get(cache, replace(PAIR, chosen=Reply(PAIR.chosen.ids, np.array([False, True])))) is None
    assert get(ScoreCache(tmp_path, "b"), PAIR) is None


def test_non_finite_scores_are_not_kept(tmp_path):
    cache = ScoreCache(tmp_path, "a")
    cache.put([PAIR], np.array([np.nan, -np.inf], np.float32))
    assert get(cache, PAIR) is None


def test_the_oldest_scores_go_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_SCORES", 4)
    cache, pairs = ScoreCache(tmp_path, "a"), random_pairs([(3, 3, 3)] * 4)
    for pair in pairs:
        cache.put([pair], SCORES)
    assert [get(cache, pair) is not None for pair in pairs] == [False, False, True, True]


def test_a_writer_that_is_killed_leaves_the_earlier_scores(tmp_path):
    cache = ScoreCache(tmp_path, "a")
    cache.put([PAIR], SCORES)
    writer = (
        f"import os, sqlite3; db = sqlite3.connect({str(cache.path)!r});"
        "db.execute('PRAGMA cache_size = 1'); db.execute('UPDATE scores SET logp = 0');"
        "db.executemany('INSERT INTO scores VALUES (?, 0)', ([n] for n in range(9999)));"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", writer]).returncode == 9
    assert get(ScoreCache(tmp_path, "a"), PAIR) == [-1.5, -2.25]
    assert sqlite3.connect(cache.path).execute("SELECT count(*) FROM scores").fetchone() == (2,)


def test_a_damaged_cache_is_rebuilt(tmp_path, capsys):
    (tmp_path / "reference-scores.sqlite").write_bytes(b"not a database" * 99)
    ScoreCache(tmp_path, "a").put([PAIR], SCORES)
    assert get(ScoreCache(tmp_path, "a"), PAIR) == [-1.5, -2.25]
    assert capsys.readouterr().err.count("is built again") == 1


def test_a_cache_that_cannot_be_opened_is_put_aside(tmp_path, capsys):
    (tmp_path / "reference-scores.sqlite").mkdir()
    cache = ScoreCache(tmp_path, "a")
    cache.put([PAIR], SCORES)
    assert get(cache, PAIR) is None
    assert capsys.readouterr().err.count("Going on without the cache") == 1


def test_no_damage_gives_a_wrong_score(tmp_path):
    rng, pairs = np.random.default_rng(0), random_pairs([(3, 3, 3)] * 150)
    scores = -rng.random((len(pairs), 2), np.float32)
    cache = ScoreCache(tmp_path, "a")
    cache.put(pairs, scores.ravel())
    cache.close()
    sound, missed = cache.path.read_bytes(), 0
    for width in [1, 8, 512, 4096] * 10:
        at = int(rng.integers(4096, len(sound) - width))
        cache.path.write_bytes(sound[:at] + bytes(width) + sound[at + width :])
        cache = ScoreCache(tmp_path, "a")
        for pair, expected in zip(pairs, scores.tolist(), strict=True):
            found = get(cache, pair)
            assert found in (None, expected)
            missed += found is None
        cache.close()
    assert missed


def test_a_changed_score_is_replaced(tmp_path):
    cache = ScoreCache(tmp_path, "a")
    cache.put([PAIR], SCORES)
    with sqlite3.connect(cache.path) as database:
        database.execute("UPDATE scores SET logp = zeroblob(16)")
    assert get(cache, PAIR) is None
    cache.put([PAIR], SCORES)
    assert get(cache, PAIR) == [-1.5, -2.25]
