"""Rows as demonstrations and as thumbs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray import PrefrayError
from prefray.spec.run import prepare_run
from tests.helpers import CHATML, assistant, system, user

Q, A = user("red?"), assistant("cat")
CHAT = "<turn>user\nred?</s>\n<turn>assistant\n"
PAIR = {"prompt": "7:", "chosen": " cat", "rejected": " dog"}
RANKED = {"prompt": "7:", "responses": [" bird", " dog", " cat"], "scores": [2, 1, 3]}


@pytest.fixture
def read(config):
    def examples(loss, rows, *overrides):
        """Each as its prompt, its scored text and its label."""
        spec = prepare_run(config(f"loss.type={loss}", *overrides), rows)
        decode, batch = spec.models.tokenizer.decode, spec.train.batch(range(len(spec.train)))
        replies = (batch.replies[number] for (number,) in batch.reply_numbers)
        return [
            (decode(group.prompt), decode(reply.ids[reply.scored]), label > 0.5)
            for (group, reply), label in zip(replies, batch.labels, strict=True)
        ]

    return examples


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A]},
        {"prompt": "red?", "prompt_id": 7, "messages": [Q, A]},
        {"conversations": [{"from": "human", "value": "red?"}, {"from": "gpt", "value": "cat"}]},
        {"prompt": [Q], "completion": [A]},
        {"instruction": "red?", "input": "", "output": "cat"},
        {"messages": [Q, A, user("Thanks")]},
        {"messages": [Q, A], "answer": "7", "generations": ["a", "b"]},
        {"chosen": [Q, A], "rejected": [Q, assistant("")]},
    ],
)
def test_every_form_of_a_chat_gives_the_same_demonstration(read, row):
    assert read("sft", [row]) == [(CHAT, "cat</s>\n", True)]


@pytest.mark.parametrize(
    "row",
    [{"prompt": "7:", "completion": " cat"}, {"question": "7:", "answer": " cat"}, PAIR, RANKED],
)
def test_strings_are_raw_text_and_of_several_replies_the_best_is_taken(read, row):
    assert read("sft", [row]) == [("7:", " cat</s>", True)]


def test_all_of_the_assistants_turns_are_imitated_and_only_the_last_is_judged(read):
    turns = [system("7"), Q, A, user("blue?"), assistant("no") | {"weight": 0}, Q, assistant("dog")]
    assert read("sft", [{"messages": turns}])[0][1] == "cat</s>\ndog</s>\n"
    assert read("kto", [{"messages": turns, "label": True}])[0][1] == "dog</s>\n"
    assert read("sft", [{"prompt": turns[:-1], "completion": turns[-1:]}])[0][1] == "dog</s>\n"


def test_a_conversation_that_the_template_rewrites_is_split_into_its_turns(read, tmp_path):
    last_thought = "{{ m.reasoning_content if loop.last }}{{ m.content }}"
    (template := tmp_path / "t.jinja").write_text(CHATML.replace("{{ m.content }}", last_thought))
    first, second = (assistant(said) | {"reasoning_content": "7 "} for said in ("cat", "dog"))
    found = read("sft", [{"messages": [Q, first, Q, second]}], f"model.chat_template={template}")
    assert [reply for _, reply, _ in found] == ["7 cat</s>\n", "7 dog</s>\n"]
    assert found[1][0] == f"{CHAT}cat</s>\n{CHAT}"


def test_conversations_that_open_alike_can_be_held_out(config):
    rows = [{"messages": [Q, A, user(f"{n}?"), A]} for n in range(8)]
    assert len(prepare_run(config("loss.type=sft", "data.eval_share=0.25"), rows).eval) == 2


UP = [
    True,
    1,
    1.0,
    "1",
    "+1",
    "TRUE",
    " Yes ",
    "up",
    "Thumbs Up",
    "thumbs-up",
    "👍",
    "👍🏽",
    ":+1:",
]
DOWN = [False, 0, 0.0, "0.0", "False", "no", "-", "thumbs_down", ":thumbsdown:", "👎", "Dislike"]


def thumbs(values, column="label"):
    return [{"prompt": f"{n}:", "completion": " cat", column: v} for n, v in enumerate(values)]


def test_a_thumb_may_be_spelled_in_any_usual_way(read):
    found = [is_up for *_, is_up in read("kto", thumbs(UP + DOWN))]
    assert found == [True] * len(UP) + [False] * len(DOWN)


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.sampled_from(["kto_tag", "Feedback"]))
def test_minus_one_is_down(read, ups, column):
    assert [up for *_, up in read("kto", thumbs([1 if up else -1 for up in ups], column))] == ups


def test_ambiguous_thumbs_need_a_mapping(read):
    with pytest.raises(PrefrayError, match=r"both -1 and 0.*data\.columns\.votes"):
        read("kto", thumbs([1, 0, -1]))
    with pytest.raises(PrefrayError, match=r"row 1: the thumb 5 .*data\.columns\.votes"):
        read("kto", thumbs([1, 5]))
    neutral = read("kto", thumbs([1, 0, -1]), "data.columns.votes={0: 0.5}", "data.max_skipped=1")
    assert [(prompt, up) for prompt, _, up in neutral] == [("0:", True), ("2:", False)]
    stars = read("kto", thumbs([1, 5], "rating"), "data.columns.votes={1: 0, 5: 1}")
    assert [up for *_, up in stars] == [False, True]
    with pytest.raises(PrefrayError, match="the thumb 1 is not a known one"):
        read("kto", thumbs([5, 1], "rating"), "data.columns.votes={5: 1, 2: 0}")
    assert read("kto", thumbs(["❤️"]), "data.columns.votes={❤️: 1}")[0][2]


@pytest.mark.parametrize("row", [PAIR, RANKED])
def test_a_pair_or_a_ranking_gives_a_thumb_each_way(read, row):
    assert read("kto", [row]) == [("7:", " cat</s>", True), ("7:", " dog</s>", False)]


@pytest.mark.parametrize(
    ("loss", "row", "message"),
    [
        ("dpo", {"messages": [Q, A]}, "a demonstration: 1.*loss.type=sft"),
        ("orpo", {"prompt": "7", "completion": "cat"}, "a demonstration: 1.*loss.type=sft"),
        ("dpo", thumbs([True])[0], "one reply with a thumb: 1.*loss.type=kto"),
        ("sft", thumbs([False])[0], "a thumbs-down: 1.*loss.type=kto"),
        ("kto", {"messages": [Q, A]}, "a demonstration with no thumb: 1.*columns.thumb.*type=sft"),
        ("sft", {"text": "red cat"}, "data.columns.completion.*Plain text"),
        ("sft", {"prompt": "7"}, "no replies: 1.*online"),
    ],
)
def test_data_for_another_loss_is_named_with_that_loss(read, loss, row, message):
    with pytest.raises(PrefrayError, match=message):
        read(loss, [row])


def test_a_table_with_its_own_column_names(config, tmp_path):
    (path := tmp_path / "log.csv").write_text("Export\n\nask;said;ok\n7:;cat;👍\n8:;dog;👎\n")
    columns = "data.columns={prompt: ask, completion: said, thumb: ok}"
    spec = prepare_run(config("loss.type=kto", f"data.train={path}", columns))
    assert (spec.train.column("label").tolist(), spec.report["thumbs_up"]) == ([1, 0], 0.5)
