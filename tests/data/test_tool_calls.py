import json

import datasets

from tests.helpers import (
    CHATML,
    assistant,
    decoded,
    make_tokenizer,
    prepare,
    user,
    write_jsonl,
)

CALLS = "{{ tools | tojson }}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
)


def calling(arguments, **more):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {
        "prompt": [user("Hi?")],
        "chosen": [assistant("") | {"tool_calls": [call]}],
        "rejected": [assistant("No.")],
        **more,
    }


def arguments_in(source):
    texts = (chosen for _, chosen, _ in decoded(source, make_tokenizer(CALLS)))
    return [json.loads(text.removesuffix("</s>\n"))["arguments"] for text in texts]


def test_nulls_in_json_are_given_and_those_that_arrow_adds_are_not(tmp_path):
    given = [{"a": "x", "b": None}, {"c": {"d": None}}]
    rows = list(map(calling, given))
    assert arguments_in(rows) == arguments_in(write_jsonl(tmp_path / "a.jsonl", rows)) == given
    schema = {"properties": {"b": {"type": "string"}}, "required": ["b"]}
    given = [{"a": "x", "b": None}, {"b": "y"}]
    rows = [calling(each, tools=[{"name": "f", "parameters": schema}]) for each in given]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert arguments_in(tmp_path / "a.parquet") == given
    report = prepare(tmp_path / "a.parquet", make_tokenizer(CALLS))[1]
    assert report["row_numbers"] == {"null arguments dropped as padding": [1]}


def test_the_older_form_of_a_call_is_read():
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": null}'}}
    assert arguments_in([calling({}) | {"chosen": [older]}]) == [{"a": None}]
