import json

import numpy as np
import pytest

from tests.helpers import (
    CHATML,
    assistant,
    decoded,
    make_tokenizer,
    prepare,
    system,
    user,
)

S, Q, A, Q2 = system("Be brief."), user("Hi?"), assistant("Hello."), user("Why?")
GOOD, BAD = assistant("Because."), assistant("No.")
HISTORY = [S, Q, A, Q2]
CHAT = [
    (
        "".join(f"<turn>{m['role']}\n{m['content']}</s>\n" for m in HISTORY) + "<turn>assistant\n",
        "Because.</s>\n",
        "No.</s>\n",
    )
]
HH = "\n\nHuman: Hi?\n\nAssistant: Hello.\n\nHuman: Why?\n\nAssistant:"


def sharegpt(message):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return {"from": names[message["role"]], "value": message["content"]}


def in_parts(messages, key):
    def parts(text):
        return [{"type": "text", key: text[:2]}, {"type": "text", key: text[2:]}]

    return [message | {"content": parts(message["content"])} for message in messages]


FORMS = {
    "explicit prompt": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "implicit prompt": {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "first turn as prompt": {
        "prompt": "Hi?",
        "chosen": [*HISTORY, GOOD],
        "rejected": [*HISTORY, BAD],
        "messages": [*HISTORY, GOOD],
    },
    "prompt repeated": {"prompt": HISTORY, "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "last turn repeated": {"prompt": HISTORY, "chosen": [Q2, GOOD], "rejected": [Q2, BAD]},
    "system only in replies": {
        "prompt": [Q],
        "chosen": [*HISTORY, GOOD],
        "rejected": [*HISTORY, BAD],
    },
    "ms-swift": {"messages": [*HISTORY, GOOD], "rejected_response": "No."},
    "ms-swift, whole": {"messages": [*HISTORY, GOOD], "rejected_messages": [*HISTORY, BAD]},
    "one side alone": {"chosen": [GOOD], "rejected": [*HISTORY, BAD]},
    "chosen as the prompt": {
        "prompt": [*HISTORY, GOOD],
        "chosen": [*HISTORY, GOOD],
        "rejected": "No.",
    },
    "ranks": {"prompt": HISTORY, "responses": ["No.", "Because."], "ranks": [1, 0]},
    "written as JSON": {
        "chosen": json.dumps([*HISTORY, GOOD]),
        "rejected": json.dumps([*HISTORY, BAD]),
    },
    "from pandas": {
        "prompt": np.array(HISTORY),
        "chosen": [GOOD],
        "rejected": [BAD],
        "images": np.array([]),
    },
    "string replies": {"prompt": HISTORY, "chosen": "Because.", "rejected": "No."},
    "text parts": {
        "prompt": in_parts(HISTORY, "text"),
        "chosen": in_parts([GOOD], "text"),
        "rejected": [BAD],
    },
    "sharegpt": {
        "conversations": [sharegpt(m) for m in HISTORY],
        "chosen": sharegpt(GOOD),
        "rejected": sharegpt(BAD),
    },
    "alpaca": {
        "system": "Be brief.",
        "history": [["Hi?", "Hello."]],
        "instruction": "Why?",
        "input": "",
        "chosen": "Because.",
        "rejected": "No.",
    },
    "chosen_messages": {
        "chosen_messages": in_parts([*HISTORY, GOOD], "value"),
        "rejected_messages": in_parts([*HISTORY, BAD], "value"),
    },
    "openai": {
        "input": {"messages": HISTORY, "tools": []},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "nemo": {
        "context": HISTORY,
        "completions": [{"rank": 1, "completion": [BAD]}, {"rank": 0, "completion": [GOOD]}],
    },
    "arena": {
        "conversation_a": [*HISTORY, BAD],
        "conversation_b": [*HISTORY, GOOD],
        "winner": "model_b",
    },
    "arena flags": {
        "system": "Be brief.",
        "prompt": '["Hi?", "Why?"]',
        "response_a": '["Hello.", "No."]',
        "response_b": '["Hello.", "Because."]',
        "winner_model_a": 0,
        "winner_model_b": 1,
        "winner_tie": 0,
    },
    "scores": {"prompt": HISTORY, "responses": ["No.", "Because."], "scores": [-1, 2.5]},
    "scored entries": {
        "prompt": HISTORY,
        "completions": [
            {"response": "Because.", "overall_score": 9},
            {"response": "No.", "overall_score": "3"},
        ],
    },
}


@pytest.mark.parametrize("row", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_pair(row):
    assert decoded([row]) == CHAT


def test_orca_and_alpaca_strings_are_chats():
    replies = {"chosen": "a", "rejected": "b"}
    rows = [
        {"system": None, "question": "Q", **replies},
        {"instruction": "Q", "input": "more", **replies},
    ]
    assert [prompt for prompt, *_ in decoded(rows)] == [
        "<turn>user\nQ</s>\n<turn>assistant\n",
        "<turn>user\nQ\nmore</s>\n<turn>assistant\n",
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": HH + " Because.", "rejected": HH + " Behold."},
        {"prompt": "Hi?", "chosen": HH + " Because.", "rejected": HH + " Behold."},
        {"prompt": HH, "chosen": " Because.", "rejected": " Behold."},
    ],
)
def test_a_transcript_splits_after_the_last_shared_marker(row):
    assert decoded([row]) == [(HH, " Because.</s>", " Behold.</s>")]
    ((prompt, chosen, _),) = decoded([row], chat_template=True)
    assert (prompt.count("<turn>"), "Human" in prompt, chosen) == (4, False, "Because.</s>\n")


@pytest.mark.parametrize("preamble", ["", "Be kind."])
def test_transcripts_that_part_early_score_only_the_assistant(preamble):
    prompt, chosen = preamble + HH[:24], HH[24:] + " Because."
    whole = {"chosen": prompt + chosen, "rejected": prompt + " Help?"}
    split = {"prompt": prompt, "chosen": chosen, "rejected": " Help?"}
    assert decoded([whole, split]) == [(prompt, " Hello. Because.</s>", " Help?</s>")] * 2


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("The sky is green.", "The sky is grey.", "The sky is"),
        ("a cat", "a cats", "a"),
        ("天空是蓝的", "天空是绿的", "天空是"),
    ],
)
def test_whole_texts_split_between_words(chosen, rejected, prompt):
    assert decoded([{"chosen": chosen, "rejected": rejected}])[0][0] == prompt


def judged(rows, **settings):
    labels = [pair.label for pair in prepare(rows, **settings)[0]]
    return [
        (c[0], r[0], label)
        for (_, c, r), label in zip(decoded(rows, **settings), labels, strict=True)
    ]


def test_votes_become_labels_with_the_winner_chosen():
    votes = ["A", "model_b", "b-is-slightly-better", "tie (bothbad)", None]
    rows = [
        {"prompt": "Q:", "completion_a": "x", "completion_b": "y", "preference": v} for v in votes
    ]
    assert judged(rows) == [("x", "y", 1), ("y", "x", 1), ("y", "x", 0.75), ("x", "y", 0.5)]
    assert prepare(rows)[1]["skipped"] == {"no vote or score": 1}


def test_columns_and_votes_can_be_mapped_by_hand():
    rows = [
        {"Frage": "Q:", "links": "x", "rechts": "y", "Wahl": vote, "prompt": "unused"}
        for vote in (1, 2.0, "egal")
    ]
    columns = {
        "prompt": "frage",
        "response_a": "links",
        "response_b": "rechts",
        "vote": "Wahl",
        "votes": {1: 1, 2: 0, "egal": 0.5},
    }
    assert judged(rows, columns=columns) == [("x", "y", 1), ("y", "x", 1), ("x", "y", 0.5)]
    assert decoded(rows, columns=columns)[0][0] == "Q:"


def test_the_pairs_that_prefray_writes_are_read_whatever_the_mapping():
    own = {"prompt": "red", "chosen": " cat", "rejected": " dog", "soft_label": 0.75, "row": 9}
    theirs = {"text": "red", "good": " cat", "rejected": " dog"}
    pairs, _ = prepare([own, theirs], columns={"prompt": "text", "chosen": "good"})
    assert [pair.label for pair in pairs] == [0.75, 1]
    assert pairs[0].chosen.ids.tolist() == pairs[1].chosen.ids.tolist()


def test_named_columns_decide_the_form_and_several_can_make_the_prompt():
    row = {
        "context": "C",
        "question": "Q:",
        "chosen": "u",
        "rejected": "v",
        "a": "x",
        "b": "y",
        "pick": "b",
    }
    columns = {
        "prompt": ["context", "question"],
        "response_a": "a",
        "response_b": "b",
        "vote": "pick",
    }
    assert decoded([row], columns=columns) == [("C\n\nQ:", "y</s>", "x</s>")]


@pytest.mark.parametrize(
    "more",
    [
        {"chosen": [{"from": "function_call", "value": '{"name": "weather"}'}]},
        {"chosen": [GOOD | {"reasoning_content": "Let me think."}]},
        {"tools": [{"name": "weather"}]},
    ],
)
def test_what_the_template_would_leave_out_is_not_lost_silently(more):
    _, report = prepare([FORMS["explicit prompt"] | more])
    assert report["skipped"] == {"the chat template leaves out tools, reasoning or text": 1}


def test_ranks_not_positions_make_the_pairs():
    ranked = [{"rank": rank, "completion": text} for rank, text in [(2, "x"), (0, "y"), (2, "z")]]
    assert judged([{"prompt": "Q:", "completions": ranked}]) == [
        ("y", "x", 1),
        ("x", "z", 0.5),
        ("y", "z", 1),
    ]


def test_ties_and_duplicates_are_kept_and_counted():
    def row(prompt, chosen="x", rejected="y", **more):
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}

    rows = [
        row("1:"), row("1:"), row("2:"), row("2:", "y", "x"),
        row("3:", score_chosen=8, score_rejected=8.0),
        row("4:", metadata={"score_chosen": 1, "score_rejected": 1}),
        row("5:", "xyz", soft_label=0.7, weight=3), row("6:", weight=0), row("7:", None),
    ]  # fmt: skip
    pairs, report = prepare(rows)
    assert report["row_numbers"] == {
        "duplicate": [1], "contradictory duplicate": [3], "tie": [4, 5],
        "zero weight": [7], "empty reply": [8],
    }  # fmt: skip
    assert (pairs[6].label, pairs[6].weight, report["chosen_longer"]) == (0.7, 3, 1)


def test_tools_reach_the_template_and_their_results_are_not_scored():
    template = "{{ tools[0].function.name }}" + CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }} {{ c.function.arguments.city }}{% endfor %}",
    )
    call = {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}
    calling = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"type": "function", "function": call}],
    }
    replies = [
        [calling, {"role": "tool", "content": "3 degrees"}, assistant("Cold.")],
        [
            {"from": "function_call", "value": json.dumps(call)},
            {"from": "observation", "value": "3 degrees"},
            assistant("Cold."),
        ],
    ]
    tools = json.dumps([{"name": "weather"}])
    rows = [
        {"prompt": [Q], "chosen": reply, "rejected": [BAD], "tools": tools} for reply in replies
    ]
    expected = (
        "weather<turn>user\nHi?</s>\n<turn>assistant\n",
        "weather Oslo</s>\nCold.</s>\n",
        "No.</s>\n",
    )
    assert decoded(rows, make_tokenizer(template)) == [expected] * 2


PLAIN = {"prompt": "Q", "chosen": "a", "rejected": "b"}


def test_replies_and_their_judgements_may_each_have_a_column():
    row = {"prompt": "Q:", "r1": "x", "r2": "y", "r3": "z", "n1": 2, "n2": 3, "n3": 1}
    replies, numbers = {"responses": ["r1", "r2", "r3"]}, ["n1", "n2", "n3"]
    by_score = [("y", "x", 1), ("x", "z", 1), ("y", "z", 1)]
    assert judged([row], columns=replies | {"scores": numbers}) == by_score
    assert judged([row], columns=replies | {"ranks": numbers}) == [
        (worse, better, 1) for better, worse, _ in by_score
    ]


@pytest.mark.parametrize(
    ("first", "second", "columns", "reading"),
    [
        (
            {"instruction": "Q", "input": "x"},
            {"instruction": "R", "input": ""},
            {"prompt": ["instruction", "input"]},
            "raw text",
        ),
        ({"prompt": "Q"}, {"prompt": "R", "system": "S"}, {}, "a chat"),
        ({"prompt": "Q", "chat_template_kwargs": {"x": 1}}, {"prompt": "R"}, {}, "a chat"),
    ],
)
def test_a_files_strings_have_one_reading(first, second, columns, reading):
    rows = [row | {"chosen": "a", "rejected": "b"} for row in (first, second)]
    assert prepare(rows, columns=columns)[1]["forms"] == [f"chosen and rejected, as {reading}"]


def test_a_system_column_is_kept_beside_a_system_message():
    row = FORMS["explicit prompt"]
    assert decoded([row | {"system": "Be brief."}]) == CHAT
    assert "system\nBe kind.\n\nBe brief.</s>" in decoded([row | {"system": "Be kind."}])[0][0]


@pytest.mark.parametrize("cell", ["NA", "n/a", "nan", ""])
def test_a_score_may_be_absent(cell):
    assert judged([PLAIN | {"score_chosen": cell, "score_rejected": cell}]) == [("a", "b", 1)]


def test_a_chosen_reply_that_is_scored_lower_is_kept_and_counted():
    rows = [PLAIN | {"prompt": str(n), "score_chosen": n, "score_rejected": 0} for n in (1, -1)]
    assert prepare(rows)[1]["row_numbers"] == {"chosen scored below rejected": [1]}


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_turn_of_weight_0_is_read_but_not_scored(mark):
    replies = [[A | mark, Q2, GOOD], [A, Q2, GOOD | mark], [GOOD | mark]]
    rows = [{"prompt": [Q], "chosen": reply, "rejected": [BAD]} for reply in replies]
    assert [chosen for _, chosen, _ in decoded(rows)] == ["Because.</s>\n", "Hello.</s>\n"]
    assert prepare(rows)[1]["skipped"] == {"no scored token": 1}


def test_cutting_never_leaves_a_reply_without_a_scored_token():
    row = {"prompt": [Q], "chosen": [A | {"weight": 0}, Q2, GOOD], "rejected": [BAD]}
    tokenizer, reasons = make_tokenizer(), set()
    for limit in range(2, 60):
        pairs, report = prepare([row], tokenizer, max_length=limit)
        assert all(min(pair.lengths) > 0 for pair in pairs)
        reasons |= report["skipped"].keys()
    assert "no scored token after cutting" in reasons
