import numpy as np
import pytest

from prefray.config.online import OnlineConfig
from prefray.data.pairs import batch_of
from prefray.rollout.batch import JudgedGroup, Rollout
from prefray.rollout.engines.base import Sample
from prefray.rollout.verdict import Case, Verdict
from tests.helpers import assistant, make_tokenizer, prepare, user
from tests.rollout.helpers import make_prompt, read_prompts


def sample(*logps):
    return Sample(np.arange(4, 4 + len(logps), dtype=np.int32), np.array(logps, np.float32), True)


SAMPLES = [sample(-1), sample(-1, -2), sample(-1, -1, -4)]


def rollout(answers, prompt=None, **settings):
    case = Case(prompt or make_prompt("red"), ["cat", "dog", "bird"])
    reference = np.array([-2, -3, -11], np.float32)
    group = JudgedGroup(case, SAMPLES, Verdict(np.array(answers, float), 3), reference)
    return Rollout([group], OnlineConfig(**settings))


def test_the_kl_is_over_every_reply_and_the_gap_over_the_tokens_that_are_trained_on():
    made = rollout([0, 5, 1])
    assert made.reply_numbers.tolist() == [[1, 0]]
    metrics = made.metrics(np.array([[-3.5, -0.75], [-99, -99]], np.float32))
    assert metrics["kl"] == pytest.approx((1 + 0 + 5) / 3)
    assert metrics["logprob_gap"] == pytest.approx((0.5 + 0.25) / 3)
    assert (made.counts["longer"], made.counts["shorter"]) == (1, 0)
    assert (metrics["score"], metrics["length"]) == (2, 2)


def test_the_prompt_and_each_reply_are_scored_once_however_many_pairs_use_them():
    (group,) = batch_of(rollout([0, 5, 1], pairs="all").pairs).groups
    assert sorted(len(reply.ids) for reply in group.replies) == [1, 2, 3]


def test_a_saved_chat_pair_keeps_its_history_tools_and_soft_label():
    template = (
        "{{ tools[0].function.name }}{% for m in messages %}<turn>{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<turn>{% endif %}"
    )
    tokenizer = make_tokenizer(template)
    row = {"prompt": [user("red"), assistant("7"), user("blue")], "tools": [{"name": "sings"}]}
    (prompt,), _ = read_prompts([row], tokenizer)
    made = rollout([[0.5, 0.25, 0.5], [0.75, 0.5, 0.5], [0.5, 0.5, 0.5]], prompt)
    (pair,), _ = prepare(made.records(), tokenizer)
    assert pair.prompt.tolist() == prompt.ids.tolist() and pair.label == 0.75
    assert [tokenizer.decode(reply.ids) for reply in pair.replies] == ["dog</s>", "cat</s>"]
