"""A row of K replies is tokenised and stored as K replies, and gives the pairs that it holds."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.data.render import Renderer
from tests.helpers import CHATML, WORDS, assistant, make_tokenizer, prepare, user

texts = st.lists(st.sampled_from([*WORDS, " ", "s", "\n"]), max_size=9).map("".join)
TOKENIZER = make_tokenizer("{{ raise_exception('no') if 'dog' in messages[-1].content }}" + CHATML)


def ranked(count, length=100):
    replies = [f"{n}" + " red" * length for n in range(count)]
    return {"prompt": "blue " * length + ":", "responses": replies, "scores": list(range(count))}


def tokens(pairs):
    return [
        (p.prompt.tolist(), *((r.ids.tolist(), r.scored.tolist()) for r in p.replies))
        for p in pairs
    ]


@given(st.lists(texts, min_size=3, max_size=5), st.integers(8, 70), st.booleans())
def test_a_ranking_gives_what_its_pairs_give_one_by_one(replies, max_length, chat):
    """Replies merge with the prompt's last token, or are empty, too long or refused."""
    turns = [user("red"), assistant("7"), user("blue"), assistant("7"), user("cat")]
    prompt = turns if chat else "red blue sing"
    row = {"prompt": prompt, "responses": replies, "ranks": list(range(len(replies)))}
    singles = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for chosen, rejected in itertools.combinations(replies, 2)
    ]
    found, report = prepare([row], TOKENIZER, max_length=max_length)
    expected, expected_report = prepare(singles, TOKENIZER, max_length=max_length)
    assert tokens(found) == tokens(expected)
    assert (report["skipped"], report["kept"]) == (
        expected_report["skipped"],
        expected_report["kept"],
    )


@pytest.mark.parametrize("count", [2, 8, 64])
def test_each_reply_is_rendered_stored_and_read_once(count, tmp_path, monkeypatch):
    rendered, raw = [], Renderer.raw
    monkeypatch.setattr(Renderer, "raw", lambda *args: rendered.append(1) or raw(*args))
    pairs, _ = prepare([ranked(count)], cache=tmp_path)
    (group,) = pairs.batch(range(len(pairs))).groups
    assert (len(pairs), len(rendered), len(group.replies)) == (
        count * (count - 1) // 2,
        count,
        count,
    )
    (file,) = (tmp_path / "tokens").iterdir()
    assert file.stat().st_size < 5000 + 1000 * (count + 1) + 25 * len(pairs)
