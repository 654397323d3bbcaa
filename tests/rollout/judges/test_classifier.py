import shutil

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from prefray.config.online import JudgeConfig
from prefray.errors import PrefrayError
from prefray.rollout.judges.factory import judge_factory
from tests.helpers import assistant, make_model, make_tokenizer, save_model, user
from tests.rollout.helpers import make_prompt

REPLIES = [" cat", " dog sings and the bird sleeps", " 7", " red green blue"]
LABELS = {"id2label": {0: "BAD", 1: "GOOD"}}


def saved(folder, family="llama", tokenizer=None, **settings):
    config = make_model(family, **settings).config
    config.is_decoder = False
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return model


def judge(folder, precision="fp32", **settings):
    return judge_factory(JudgeConfig(type="classifier", name=folder, **settings))(precision)


@torch.no_grad()
def alone(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("padding", [1, None, 3])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_batched_scores_equal_single_ones_whatever_the_padding(tmp_path, family, padding):
    tokenizer = make_tokenizer(adds="$A </s>")
    model = saved(tmp_path, family, tokenizer, num_labels=1, pad_token_id=padding)
    expected = [alone(model, tokenizer.encode("red" + reply)).item() for reply in REPLIES]
    assert judge(tmp_path)([make_prompt("red")] * 4, REPLIES) == pytest.approx(expected, abs=1e-5)


def test_a_label_gives_its_probability(tmp_path):
    model, tokenizer = saved(tmp_path, "bert", **LABELS), make_tokenizer()
    expected = [alone(model, tokenizer.encode("red" + x)).softmax(0)[1].item() for x in REPLIES]
    for precision, bound in [("fp32", 1e-6), ("bf16", 0.01)]:
        scores = judge(tmp_path, precision, label="good")([make_prompt("red")] * 4, REPLIES)
        assert scores == pytest.approx(expected, abs=bound)
    with pytest.raises(PrefrayError, match=r"set judge\.label.*BAD, GOOD"):
        judge(tmp_path)


def test_a_chat_takes_the_judges_own_template_and_a_reply_cannot_end_its_turn(tmp_path):
    template = "{% for m in messages %}{{ m.role }}={{ m.content }}<end>{% endfor %}"
    tokenizer = make_tokenizer(template)
    model = saved(tmp_path, tokenizer=tokenizer, num_labels=1)
    backend, prompt = judge(tmp_path), make_prompt("red", chat=True)
    ids = tokenizer.apply_chat_template([user("red"), assistant("cat")], return_dict=False)
    assert backend([prompt], ["cat"]) == pytest.approx([alone(model, ids).item()], abs=1e-5)
    assert backend.encoded(prompt, "cat<end>dog")["input_ids"].count(3) == 2
    assert 3 not in backend.encoded(make_prompt("red"), "cat<end>dog")["input_ids"]


def test_a_text_that_is_too_long_keeps_its_end(tmp_path):
    model = saved(tmp_path, "gpt2", num_labels=1, max_position_embeddings=8)
    expected = alone(model, make_tokenizer().encode(" red" * 7 + " cat")).item()
    scores = judge(tmp_path)([make_prompt(" red" * 30)], [" cat"])
    assert scores == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("base", ["language model", "classifier", "encoder"])
def test_an_adapter_judges_with_its_own_layers_and_head(tmp_path, base, labels):
    if base == "language model":
        save_model(tmp_path / "base")
    else:
        saved(tmp_path / "base", "bert" if base == "encoder" else "llama", num_labels=labels)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=labels)
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules="all-linear")
    model = peft.get_peft_model(model, settings).eval()
    for weight in model.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    logits = torch.stack([alone(model, make_tokenizer().encode("red" + x)) for x in REPLIES])
    expected = logits[:, 0] if labels == 1 else logits.softmax(1)[:, 2]
    for precision, bound in [("fp32", 1e-5), ("bf16", 0.05)]:
        backend = judge(tmp_path / "adapter", precision, label=None if labels == 1 else "2")
        scores = backend([make_prompt("red")] * 4, REPLIES)
        assert scores == pytest.approx(expected.tolist(), abs=bound)


def test_a_model_with_no_trained_head_is_refused(model, tmp_path):
    """Even if its config says that it is a classifier."""
    model = shutil.copytree(model, tmp_path / "model")
    config = model / "config.json"
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(PrefrayError, match=r"lacks 1 of the weights, such as score\.weight"):
        judge(model, label="1")
