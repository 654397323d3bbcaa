import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.data.account import account
from prefray.errors import PrefrayError
from tests.helpers import WORDS, assistant, make_tokenizer, prepare, system, user, write_jsonl
from tests.rollout.helpers import read_prompts

TRANSCRIPT = "\n\nHuman: red\n\nAssistant: cat\n\nHuman: blue\n\nAssistant:"
HISTORY = [system("sings"), user("red"), assistant("cat"), user("blue")]
PAIRS = {
    "raw": {"prompt": "Total:", "chosen": " 7 euros", "rejected": " (unknown)"},
    "chat": {"prompt": HISTORY, "chosen": [assistant("dog")], "rejected": [assistant("bird")]},
    "whole conversations": {
        "prompt": "red",
        "chosen": [*HISTORY, assistant("dog")],
        "rejected": [*HISTORY, assistant("bird")],
    },
    "transcripts": {"chosen": TRANSCRIPT + " dog", "rejected": TRANSCRIPT + " bird"},
    "alpaca": {"instruction": "red", "input": "blue", "chosen": "dog", "rejected": "bird"},
    "scored": {"question": "red:", "responses": [" a", " b", " c"], "scores": [1, 2, 3]},
}


@pytest.mark.parametrize("adds", [None, "<s> $A"])
@pytest.mark.parametrize("form", PAIRS)
def test_a_row_of_pairs_gives_one_prompt_with_the_offline_ids(form, adds):
    tokenizer = make_tokenizer(adds=adds)
    (prompt,), _ = read_prompts([PAIRS[form]], tokenizer)
    assert prompt.ids.tolist() == prepare([PAIRS[form]], tokenizer)[0][0].prompt.tolist()
    assert prompt.source == PAIRS[form]


@pytest.mark.parametrize(
    ("alone", "form"),
    [
        ({"prompt": "Total:"}, "raw"),
        ({"question": "Total:", "answer": "7"}, "raw"),
        ({"question": "Total:", "answers": ["7", "seven"]}, "raw"),
        ({"question": "Total:", "answers": [7]}, "raw"),
        ({"question": "Total:", "answers": []}, "raw"),
        ({"question": "Total:", "answers": {"text": ["7"]}}, "raw"),
        ({"prompt": "Total:", "chosen": None, "rejected": None}, "raw"),
        ({"prompt": "Total:", "response_a": "x", "response_b": "y", "vote": ""}, "raw"),
        ({"prompt": HISTORY}, "chat"),
        ({"messages": [*HISTORY, assistant("dog")]}, "chat"),
        ({"prompt": TRANSCRIPT}, "transcripts"),
        ({"instruction": "red", "input": "blue", "output": "dog"}, "alpaca"),
    ],
)
def test_a_prompt_needs_no_replies(alone, form):
    (first, second), _ = read_prompts([alone, PAIRS[form]])
    assert first.ids.tolist() == second.ids.tolist()


@given(st.lists(st.sampled_from([*WORDS, " ", "\n", "é", "</s>", "<turn>"]), max_size=8))
def test_a_special_token_in_a_message_stays_text(parts):
    tokenizer, text = make_tokenizer(), "a" + "".join(parts)
    (prompt,), _ = read_prompts([{"prompt": text}], tokenizer, chat_template=True)
    assert tokenizer.decode(prompt.ids) == f"<turn>user\n{text}</s>\n<turn>assistant\n"
    assert prompt.ids.tolist().count(tokenizer.eos_token_id) == 1
    assert prompt.text == text


def test_old_turns_make_room_and_what_cannot_be_used_is_counted():
    long = [system("sings"), user("red " * 30), assistant("cat"), user("blue")]
    rows = [{"prompt": long}, {"prompt": "red " * 60}, {"prompt": " ", "id": 1}, {"prompt": "dog"}]
    prompts, read = read_prompts(rows, max_length=40)
    assert [prompt.row for prompt in prompts] == [0, 3]
    (short,), _ = read_prompts([{"prompt": [system("sings"), user("blue")]}])
    assert prompts[0].ids.tolist() == short.ids.tolist()
    assert prompts[0].text.endswith("Assistant: cat\n\nUser: blue")
    report = account(read, make_tokenizer())
    assert report["skipped"] == {"prompt too long": 1, "empty prompt": 1}
    assert report["kept"] == {"older turns dropped": 1}


def test_a_table_may_name_its_prompts_otherwise(tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text('Question;Answer\n"red; blue";7\n')
    (prompt,), _ = read_prompts(path)
    assert (prompt.text, prompt.source["Answer"]) == ("red; blue", "7")
    assert read_prompts(path, columns={"prompt": "Answer"})[0][0].text == "7"


def test_prompts_and_pairs_of_one_file_are_cached_apart(tmp_path):
    path = write_jsonl(tmp_path / "pairs.jsonl", [PAIRS["scored"]])
    for _ in range(2):
        assert len(prepare(path, cache=tmp_path / "cache")[0]) == 3
        assert len(read_prompts(path, cache=tmp_path / "cache")[0]) == 1


def test_a_row_with_no_prompt_or_a_chat_with_no_template_is_refused():
    with pytest.raises(PrefrayError, match=r"row 0.*its columns are text"):
        read_prompts([{"text": "red"}])
    with pytest.raises(PrefrayError, match="no chat template"):
        read_prompts([{"prompt": HISTORY}], make_tokenizer(template=None))
