"""Every chat template that TRL ships, against rows of every shape."""

import datetime
import json
import re
from functools import cache
from importlib.metadata import distribution

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prefray.data.conversation import LEFT_OUT
from tests.helpers import CHATML, assistant, decoded, make_tokenizer, prepare, system, user
from tests.rollout.helpers import read_prompts

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKERS = re.compile(
    r"<\|[\w:]+\|>|<\w+\|>|<\|\w+>|<\uff5c[^\uff5c]+\uff5c>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
WORD = re.compile(r"(?:Own|Other)[A-Z][a-z]+")
"""Each piece of a row is one unique word, which says whether the assistant's reply has it."""


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_with(name):
    """A token for each byte, and for each of the template's markers."""
    source = source_of(name)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(MARKERS.findall(source))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def calling(arguments, content="", **more):
    function = {"name": "lookup", "arguments": arguments}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    return assistant(content) | {"tool_calls": [call], **more}


ASK, ANSWER = user("OtherAsk"), assistant("OwnAnswer")
RESULT = {"role": "tool", "name": "lookup", "tool_call_id": "a1b2c3d4e", "content": "OtherResult"}
CALL = calling({"city": "OwnCity"})
PROPERTIES = {"city": {"type": "string", "description": "Where"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "lookup", "description": "Find", "parameters": SCHEMA},
}
SHAPES = {
    "plain": ([ASK], [ANSWER]),
    "system": ([system("OtherRule"), ASK], [ANSWER]),
    "history": ([system("OtherRule"), user("OtherHi"), assistant("OtherYes"), ASK], [ANSWER]),
    "reasoning_content": ([ASK], [ANSWER | {"reasoning_content": "OwnThought"}]),
    "reasoning": ([ASK], [ANSWER | {"reasoning": "OwnThought"}]),
    "thinking": ([system("OtherRule"), ASK], [ANSWER | {"thinking": "OwnThought"}]),
    "inline reasoning": ([ASK], [assistant("<think>\nOwnThought\n</think>\n\nOwnAnswer")]),
    "call": ([ASK], [CALL]),
    "call as text": ([system("OtherRule"), ASK], [calling(json.dumps({"city": "OwnCity"}))]),
    "null argument": ([ASK], [calling({"city": "OwnCity", "OwnUnit": None})]),
    "words and a call": ([ASK], [calling({"city": "OwnCity"}, "OwnWords")]),
    "result in the prompt": ([ASK, calling({"city": "OtherCity"}), RESULT], [ANSWER]),
    "result in the reply": ([ASK], [CALL, RESULT, ANSWER]),
    "reasoned call": ([ASK], [CALL | {"reasoning_content": "OwnThought"}, RESULT, ANSWER]),
    "user in the reply": ([ASK], [assistant("OwnFirst"), user("OtherAgain"), ANSWER]),
    "weight 0": ([ASK], [assistant("OtherFirst") | {"weight": 0}, user("OtherAgain"), ANSWER]),
}


def row_of(shape):
    prompt, chosen = SHAPES[shape]
    row = {"prompt": prompt, "chosen": chosen, "rejected": [assistant("Nothing")]}
    return row | {"tools": [TOOL]} if "tool_calls" in str(row) else row


@cache
def outcomes(name):
    """For each shape that trains, the whole text and the scored text; and the others' reasons."""
    tokenizer = tokenizer_with(name)
    pairs, report = prepare(list(map(row_of, SHAPES)), tokenizer, max_length=10_000)
    texts = {
        list(SHAPES)[pair.row]: (
            tokenizer.decode([*pair.prompt, *pair.chosen.ids]),
            tokenizer.decode(pair.chosen.ids[pair.chosen.scored]),
        )
        for pair in pairs
    }
    return tokenizer, texts, report["skipped"]


def oracle(tokenizer, shape):
    """The library's own rendering, if it has all of the row. It wants objects as arguments."""
    row = row_of(shape)
    turns = json.loads(json.dumps(row["prompt"] + row["chosen"]))
    for call in (call["function"] for turn in turns for call in turn.get("tool_calls", [])):
        if isinstance(call["arguments"], str):
            call["arguments"] = json.loads(call["arguments"])
    try:
        text = tokenizer.apply_chat_template(turns, tools=row.get("tools"), tokenize=False)
    except Exception:
        return None
    is_whole = set(WORD.findall(str(row))) == set(WORD.findall(text)) and "{'city'" not in text
    return text if is_whole else None


def test_trl_has_its_templates():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_a_row_is_whole_in_the_tokens_or_counted_and_only_the_assistant_is_scored(name):
    tokenizer, texts, skipped = outcomes(name)
    assert len(texts) + sum(skipped.values()) == len(SHAPES)
    assert "plain" in texts
    for shape in SHAPES:
        expected = oracle(tokenizer, shape)
        if shape not in texts:
            assert expected is None, shape
            continue
        whole, scored = texts[shape]
        words = set(WORD.findall(str(row_of(shape))))
        assert set(WORD.findall(whole)) == words, shape
        assert set(WORD.findall(scored)) == {w for w in words if w.startswith("Own")}, shape
        if expected:
            assert whole.removesuffix("</s>") == expected.removesuffix("</s>"), shape


THOUGHT = "<think>\nOwnThought\n</think>\n\nOwnAnswer"


@pytest.mark.parametrize(
    ("name", "shape", "written"),
    [
        ("deepseek_r1_distill", "inline reasoning", THOUGHT),
        ("deepseek_r1_distill", "reasoning", THOUGHT),
        ("deepseekv3_v5", "inline reasoning", "Assistant\uff5c><think>OwnThought\n</think>"),
        ("smollm3", "reasoning_content", THOUGHT),
        ("gemma4", "reasoning", "model\n<|channel>thought\nOwnThought\n<channel|>OwnAnswer<turn|>"),
        ("gptoss", "reasoned call", "analysis<|message|>OwnThought<|end|>"),
        ("mistral_nemo", "history", "[INST]OtherRule\n\nOtherAsk[/INST]OwnAnswer</s>"),
        ("mistral_7b_v0_3", "system", "OtherRule\n\nOtherAsk[/INST] OwnAnswer</s>"),
        ("deepseekv3", "call", '```json\n{"city": "OwnCity"}\n```'),
        ("qwen2_5", "null argument", '{"city": "OwnCity", "OwnUnit": null}'),
    ],
)
def test_what_a_template_drops_from_a_finished_turn_still_trains(name, shape, written):
    assert written in outcomes(name)[1][shape][0]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "mistral_nemo", "gemma4"])
def test_such_a_reply_follows_the_prompt_that_generation_gives(name):
    shape = "system" if name == "mistral_nemo" else "thinking"
    tokenizer, texts, _ = outcomes(name)
    given = tokenizer.apply_chat_template(
        SHAPES[shape][0], add_generation_prompt=True, tokenize=False
    )
    assert texts[shape][0].startswith(given)


def test_arguments_that_a_template_wants_as_text_keep_their_spelling():
    row = row_of("call") | {"chosen": [calling('{"city":"Århus","n":2.50}')]}
    assert '{"city":"Århus","n":2.50}' in decoded([row], tokenizer_with("deepseekv3"))[0][1]


@pytest.mark.parametrize(
    "changes",
    [
        {"prompt": [user("lookup city OwnCity")], "chosen": [CALL]},
        {"prompt": [user("lookup")], "tools": [TOOL]},
        {"prompt": [system("user"), ASK]},
        {"chosen": [ANSWER | {"reasoning": "OwnAnswer"}]},
    ],
    ids=["call", "tool", "system", "reasoning"],
)
def test_words_that_are_in_the_text_by_chance_do_not_hide_a_loss(changes):
    tokenizer = make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    assert prepare([row_of("plain") | changes], tokenizer)[1]["skipped"] == {LEFT_OUT: 1}


def test_an_online_prompt_is_whole_or_counted():
    tokenizer = make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    rows = [{"prompt": [system("Be brief."), ASK]}, {"prompt": [ASK]}]
    assert [prompt.row for prompt in read_prompts(rows, tokenizer)[0]] == [1]


@pytest.mark.parametrize(
    ("name", "changes", "remark"),
    [
        (
            "qwen3",
            {"prompt": [ASK, ANSWER | {"reasoning": "Hm."}, ASK]},
            "earlier reasoning dropped",
        ),
        ("qwen3", {"chosen": [ANSWER, user("Thanks.")]}, "turns after the reply dropped"),
        ("deepseekv3", row_of("call"), "tools called but not listed"),
    ],
)
def test_what_the_model_would_never_see_is_counted(name, changes, remark):
    assert prepare([row_of("plain") | changes], tokenizer_with(name))[1]["kept"] == {remark: 1}


@pytest.mark.parametrize("name", [n for n in NAMES if "strftime_now" in source_of(n)])
def test_a_template_sees_the_given_date_as_today(name):
    tokenizer, day = tokenizer_with(name), datetime.date(2019, 3, 7)
    source = re.sub(
        r"""strftime_now\(["'](.*?)["']\)""", lambda m: repr(day.strftime(m[1])), source_of(name)
    )
    expected = tokenizer.apply_chat_template(
        [ASK], chat_template=source, add_generation_prompt=True, tokenize=False
    )
    (prompt,), _ = read_prompts([{"prompt": [ASK]}], tokenizer, date=day, max_length=10_000)
    assert tokenizer.decode(prompt.ids) == expected


@pytest.mark.parametrize(("clock", "tables"), [("", 1), ("{{ strftime_now('%Y') }}", 2)])
def test_the_date_is_in_the_caches_key_only_if_the_template_prints_it(clock, tables, tmp_path):
    tokenizer = make_tokenizer(clock + CHATML)
    for year in ("2019", "2020"):
        found = decoded([row_of("plain")], tokenizer, cache=tmp_path, date=f"{year}-01-01")
        assert (year in found[0][0]) == bool(clock)
    assert len(list(tmp_path.rglob("*.arrow"))) == tables
