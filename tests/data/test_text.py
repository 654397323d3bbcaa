import pytest

from prefray.data.text import readable, row_of
from tests.helpers import assistant, decoded, make_tokenizer, prepare, user

CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOLS = (
    "{{ tools }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ m.tool_calls }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
HISTORY = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "é\n", "chosen": " red", "rejected": "42"},
        {"chosen": "the cat runs", "rejected": "the cat sleeps"},
        {"chosen": f"{HISTORY} d\n\nHuman: e\n\nAssistant: f", "rejected": f"{HISTORY} g"},
        {"system": "s", "question": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "p", "response_a": "a", "response_b": "b", "vote": "b"},
        {"prompt": "p", "responses": ["a", "b", "c"], "scores": [1, 3, 2]},
        {
            "prompt": [user("q")],
            "chosen": [assistant("") | {"tool_calls": [CALL]}],
            "rejected": [assistant("no")],
            "tools": [{"name": "f"}],
        },
    ],
    ids=["strings", "whole texts", "transcripts", "system", "vote", "scores", "tools"],
)
def test_a_pair_written_out_reads_back_as_the_same_tokens(row):
    tokenizer = make_tokenizer(TOOLS)
    pairs, _ = prepare([row], tokenizer)
    again = [row_of(pairs, index) for index in range(len(pairs))]
    assert decoded(again, tokenizer) == decoded([row], tokenizer)


def test_the_text_is_kept_whole_when_the_tokens_are_cut():
    row = {"prompt": "p", "chosen": " red" * 50, "rejected": " blue"}
    assert row_of(prepare([row], max_length=8)[0], 0) == row


def test_speakers_are_named_only_among_several_turns():
    assert readable([user("hi")]) == "hi"
    assert readable([user("hi"), assistant("yes")]) == "User: hi\n\nAssistant: yes"


@pytest.mark.parametrize(
    ("given", "columns", "expected"),
    [
        ({"Annotator": " ann "}, {}, "ann"),
        ({"worker_id": 7.0}, {}, "7"),
        ({"who": 0}, {"annotator": "who"}, "0"),
        ({"annotator": ""}, {}, None),
        ({"annotator": ["a", "b"]}, {}, None),
    ],
)
def test_the_annotator_is_read_as_a_name(given, columns, expected):
    pairs, _ = prepare([{"prompt": "p", "chosen": "a", "rejected": "b"} | given], columns=columns)
    assert pairs.column("annotator").tolist() == [expected]
