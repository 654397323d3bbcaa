import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray import PrefrayError
from tests.helpers import CHATML, assistant, decoded, make_tokenizer, prepare, system, user

# Written for these tests, in the manner of each family's own.
LLAMA3 = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<turn>system\n\nBe kind.<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n\n{{ m.content | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n\n{% endif %}"
)
QWEN3 = (
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
BARE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
STYLES = {"llama3": LLAMA3, "qwen3": QWEN3, "gemma": GEMMA, "mistral": MISTRAL, "chatml": CHATML}
each_style = pytest.mark.parametrize("template", STYLES.values(), ids=STYLES)
texts = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=20).filter(str.strip)


def row(prompt="Q", chosen=" red", rejected=" dog"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize("adds", [None, "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("written", ["", "<s>"])
def test_plain_text_has_one_bos_or_none_and_one_eos(adds, written):
    bos = "<s>" if adds or written else ""
    found = decoded([row(written + "Q", " red</s>")], make_tokenizer(adds=adds))
    assert found == [(bos + "Q", " red</s>", " dog</s>")]


@each_style
def test_a_chat_has_the_templates_bos_and_one_scored_end_marker(template):
    rows = [row([user("Q")], [assistant("red</s>")], [assistant("dog")])]
    ((prompt, *replies),) = decoded(rows, make_tokenizer(template, adds="<s> $A"))
    assert prompt.count("<s>") == ("bos_token" in template)
    assert [reply.count("</s>") + reply.count("<end>") for reply in replies] == [1, 1]


def test_a_template_that_closes_no_turn_gets_an_eos_and_one_that_closes_twice_loses_it():
    rows = [row([user("Q")], "red", "dog")]
    assert decoded(rows, make_tokenizer(BARE))[0][1] == " red\n</s>"
    twice = LLAMA3 + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    assert decoded(rows, make_tokenizer(twice))[0][1] == "red<end>"


def test_tokens_that_merge_across_the_boundary_are_scored_on_both_sides():
    found = decoded([row("Total: ", "7 euros", "(unknown)")])
    assert found == [("Total:", " 7 euros</s>", " (unknown)</s>")]


def test_an_empty_prompt_gets_a_token_to_predict_from():
    assert decoded([row("", "A", "B")]) == [("<s>", "A</s>", "B</s>")]
    assert prepare([row(), row(None, " red cat")])[1]["row_numbers"] == {"empty prompt": [1]}


@given(texts, texts, texts)
def test_plain_text_decodes_back_with_every_reply_character_scored(prompt, chosen, rejected):
    tokenizer = make_tokenizer()
    pairs, report = prepare([row("." + prompt, chosen, rejected)], tokenizer)
    assert report["skipped"] == ({"identical replies": 1} if chosen == rejected else {})
    for pair in pairs:
        for reply, text in zip(pair.replies, (chosen, rejected), strict=True):
            whole = tokenizer.decode([*pair.prompt, *reply.ids])
            assert whole.removeprefix("<s>") == f".{prompt}{text}</s>"
            assert tokenizer.decode(reply.ids[reply.scored]).endswith(text + "</s>")


@each_style
@given(st.lists(texts, min_size=4, max_size=4))
def test_prompt_plus_reply_rebuilds_each_rendering(template, said):
    tokenizer = make_tokenizer(template)
    prompt = [user(said[0]), assistant(said[1]), user(said[2])]
    replies = [assistant("a" + said[3])], [assistant("b" + said[3])]
    (pair,) = prepare([row(prompt, *replies)], tokenizer)[0]
    for reply, turns in zip(pair.replies, replies, strict=True):
        expected = tokenizer.apply_chat_template(prompt + turns, return_dict=False)
        assert [*pair.prompt, *reply.ids] == expected


def test_a_default_system_line_occurs_once_outside_the_scored_span():
    ((prompt, chosen, _),) = decoded(
        [row("Q", "red", "dog")], make_tokenizer(LLAMA3), chat_template=True
    )
    assert (prompt.count("Be kind."), chosen) == (1, "red<end>")


def test_a_thinking_block_that_only_generation_opens_is_left_out():
    tokenizer = make_tokenizer(CHATML.replace("assistant\n", "assistant\n<think>\n"))
    found = decoded([row([user("Q")], "red", "dog")], tokenizer)
    assert found == [("<turn>user\nQ</s>\n<turn>assistant\n", "red</s>\n", "dog</s>\n")]


@pytest.mark.parametrize(
    ("template", "unusable", "reason"),
    [
        (
            MISTRAL,
            row([system("S"), user("Q")], [assistant("a"), user("R"), assistant("b")]),
            "the chat template rewrites earlier turns",
        ),
        (GEMMA, row([user("Q"), user("Q")]), "the chat template refuses it: roles must alternate"),
    ],
    ids=["rewritten", "refused"],
)
def test_a_row_that_the_template_cannot_render_is_refused_by_name(template, unusable, reason):
    _, report = prepare([row([user("Q")]), unusable], make_tokenizer(template))
    assert report["row_numbers"] == {reason: [1]}


@each_style
def test_only_the_assistants_turns_of_a_long_reply_are_scored(template):
    reply = [
        assistant("red"),
        user("cat"),
        assistant("blue"),
        user("bird"),
        assistant("green"),
        user("7"),
    ]
    ((_, chosen, _),) = decoded([row([user("Q")], reply, "dog")], make_tokenizer(template))
    scored = [
        word
        for word in ("red", "cat", "blue", "bird", "green", "7", "<turn>", "INST")
        if word in chosen
    ]
    assert scored == ["red", "blue", "green"]
    assert chosen.count("</s>") + chosen.count("<end>") == 3


def test_a_special_token_that_a_message_quotes_stays_text():
    tokenizer = make_tokenizer()
    rows = [row([user("what is </s>?")], "</s> ends a <turn>", "dog")]
    (pair,) = prepare(rows, tokenizer)[0]
    assert [list(ids).count(tokenizer.eos_token_id) for ids in (pair.prompt, pair.chosen.ids)] == [
        1,
        1,
    ]
    assert decoded(rows)[0][1] == "</s> ends a <turn></s>\n"


def test_a_chat_needs_a_template():
    with pytest.raises(PrefrayError, match="no chat template"):
        prepare([row([user("Q")])], make_tokenizer(None))


def test_a_long_reply_is_cut_without_an_end_marker_and_a_short_one_stays_whole():
    rows = [row("Q", " red cat", " dog" * 200), row()]
    assert decoded(rows, max_length=32)[0] == ("Q", " red cat</s>", " dog" * 31)
    assert decoded(rows, max_length=32)[0] == decoded(rows[:1], max_length=32)[0]


def test_what_cutting_leaves_useless_is_counted():
    rows = [
        row(" red" * 40),
        row("Q", " cat" * 40 + " red", " cat" * 40 + " dog"),
        row(chosen=" \n"),
        row(),
    ]
    pairs, report = prepare(rows, max_length=32)
    assert [pair.row for pair in pairs] == [3]
    assert report["row_numbers"] == {
        "prompt too long": [0],
        "identical after cutting": [1],
        "empty reply": [2],
    }


@given(st.integers(45, 200))
def test_a_long_prompt_keeps_its_system_message_and_as_many_latest_turns_as_fit(limit):
    tokenizer = make_tokenizer()
    turns = [message for n in range(30) for message in (user(f"q{n}"), assistant(f"a{n}"))][:-1]
    pairs, report = prepare([row([system("S"), *turns], "red", "dog")], tokenizer, max_length=limit)
    (pair,) = pairs
    room = limit - max(len(reply.ids) for reply in pair.replies)
    candidates = (
        tokenizer.apply_chat_template(
            [system("S"), *turns[start:]], add_generation_prompt=True, return_dict=False
        )
        for start in range(0, 60, 2)
    )
    assert pair.prompt.tolist() == next(ids for ids in candidates if len(ids) <= room)
    assert report["kept"] == {"older turns dropped": 1}
