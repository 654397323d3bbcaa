"""A row of K replies is tokenised and stored as K replies, and gives the pairs that it holds."""

import itertools

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from prefray.data.render import Renderer
from prefray.rundir.identity import digest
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


CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"word": "red"}}}
UNUSUAL = {
    "reasoning": ([assistant("red") | {"reasoning_content": "7 euros"}], {}),
    "call": ([assistant("") | {"tool_calls": [CALL]}], {"tools": [{"name": "lookup"}]}),
}
THINKS_IF_ASKED = CHATML.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content if enable_thinking }}{{ m.content }}{{ m.tool_calls | default }}",
)


@pytest.mark.parametrize(("reply", "more"), UNUSUAL.values(), ids=UNUSUAL)
def test_what_one_reply_needs_of_the_template_does_not_reach_the_other_pairs(reply, more):
    tokenizer = make_tokenizer("{{ 'Think.' if enable_thinking }}" + THINKS_IF_ASKED)
    replies, row = [reply, [assistant("cat")], [assistant("dog")]], {"prompt": [user("7")], **more}
    singles = [row | {"chosen": a, "rejected": b} for a, b in itertools.combinations(replies, 2)]
    found = tokens(prepare([row | {"responses": replies, "ranks": [1, 2, 3]}], tokenizer)[0])
    assert found == tokens(prepare(singles, tokenizer)[0])
    assert len(found) == (2 if more else 3)


@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=4, unique=True), min_size=1))
def test_the_digest_is_that_of_the_pairs_laid_out_one_by_one(rows):
    """As format 1 computed it, from a table with a line for each pair."""
    replies = [
        [assistant("red"), user("7"), assistant("cat")] * n + [assistant(f"{n}")] for n in range(4)
    ]
    given = [
        {"prompt": "blue", "responses": [replies[n] for n in row], "ranks": row} for row in rows
    ]
    found, _ = prepare(given)
    pairs, hashed = list(found), xxhash.xxh3_64(np.arange(len(found)).tobytes())
    for pair in pairs:
        hashed.update(np.concatenate([pair.prompt, pair.chosen.ids, pair.rejected.ids]))
    for pair in pairs:
        scored = np.concatenate([reply.scored for reply in pair.replies])
        hashed.update(np.flatnonzero(~scored).astype(np.int32))
    facts = [(p.row, len(p.prompt), len(p.chosen.ids), p.label, p.weight) for p in pairs]
    hashed.update(np.array(facts).T.tobytes() + repr([None] * len(pairs)).encode())
    assert digest(found) == hashed.hexdigest()
