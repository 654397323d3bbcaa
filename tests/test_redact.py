import pickle
import string
import traceback
from urllib.parse import quote, urlencode, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray import PrefrayError
from prefray.errors import explained
from prefray.errors.redact import redact, redact_tree
from prefray.model.memory import MemoryPlan, OutOfMemory

SECRETS = st.text(string.ascii_letters + string.digits + "/@:#&=+%-_.é", max_size=12).map(
    lambda text: f"Zq{text}7x"
)


@given(SECRETS, st.sampled_from(["https", "http", "s3", "sftp"]), st.booleans())
def test_a_url_keeps_its_host_and_path_and_loses_its_secret(secret, scheme, escaped):
    shown = quote(secret, safe="") if escaped else secret
    for url in (
        f"{scheme}://me:{shown}@host:81/a/b.jsonl",
        f"{scheme}://{quote(secret, safe='')}@host:81/a/b.jsonl",
        f"{scheme}://host:81/a/b.jsonl?{urlencode({'v': 1, 'sig': secret})}",
    ):
        parts = urlsplit(redact(url))
        assert (parts.hostname, parts.port, parts.path) == ("host", 81, "/a/b.jsonl")
        text = redact(f"cannot read {url}: 404, url='{url}'")
        assert "Zq" not in text and "7x" not in text and ": 404, " in text
        assert redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/part-?.jsonl",
        "hf://datasets/org/name@main/train.parquet",
        "http://localhost:8000/v1/model@2",
        "/data/hf_datasets_cache/sk-learn-baseline-of-2026/pairs.jsonl",
        "Is http://example.org right? Ask me@example.org",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


def test_options_lose_their_secrets_and_keep_the_rest():
    plain = {"max_tokens": 9, "eos_token": "</s>", "answer_key": "gold", "words": ["key"]}
    secret = {
        **dict.fromkeys(("api_key", "apiKey", "HF_TOKEN", "client_secret", "key"), "Zq-one"),
        "password": 1234567,
        "headers": {"Authorization": "Bearer Zq-two", "X-Api-Key": "Zq-three"},
        "credentials": {"user": "Zq-four"},
        "openai": "sk-Zq-five",
        "command": "rate --with Zq-one",
    }
    options = redact_tree({"judge": {"options": plain | secret}})["judge"]["options"]
    assert options.keys() == (plain | secret).keys() and options.items() >= plain.items()
    assert "Zq" not in str(options) and "1234567" not in str(options)


def test_an_error_that_holds_data_keeps_it_between_processes():
    assert pickle.loads(pickle.dumps(OutOfMemory(MemoryPlan(8, True)))).plan == MemoryPlan(8, True)


def test_an_error_and_its_traceback_have_no_secret():
    url = "".join(["https://me:", "Zq-pw", "@host/a"])
    with pytest.raises(PrefrayError) as caught, explained(f"cannot read {url}", OSError):
        raise OSError("refused") from ValueError(url)
    assert str(caught.value) == "cannot read https://REDACTED@host/a: refused"
    assert "Zq-pw" not in "".join(traceback.format_exception(caught.value))
