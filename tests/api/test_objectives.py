"""Whole runs of SFT, KTO and a reward model, against TRL's trainers."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import prefray
from prefray.model.source import locate
from prefray.rollout.judges.classifier import ClassifierJudge
from tests.api.oracle import train_with_trl
from tests.helpers import assistant, make_model, make_tokenizer, read_metrics, text_rows, user
from tests.rollout.helpers import make_prompt

pytestmark = pytest.mark.usefixtures("cluster")
RUN = ("train.batch_size=6", "train.learning_rate=3e-3", "train.warmup=0", "data.shuffle=false")
ROWS = text_rows(36)
DEMONSTRATIONS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
THUMBS = [
    {
        "prompt": row["prompt"],
        "completion": row["chosen" if n % 3 else "rejected"],
        "label": n % 3 > 0,
    }
    for n, row in enumerate(ROWS)
]


def assert_like_trl(tmp_path, expected, *names):
    lines = read_metrics(tmp_path / "output")
    assert len(lines) == 6
    for line, peer in zip(lines, expected, strict=True):
        for name in ("loss", "grad_norm", *names):
            assert line[name] == pytest.approx(peer[name], rel=2e-4, abs=2e-5), name
    return lines


def test_sft_matches_trl_and_starts_no_reference(config, model, tmp_path):
    settings = config(*RUN, "loss.type=sft", "trainer.tokens_per_pack=30")
    summary, folder = prefray.train(settings, train_data=DEMONSTRATIONS, eval_data=ROWS[:5])
    expected = train_with_trl(model, DEMONSTRATIONS, tmp_path / "trl", 6, "sft", learning_rate=3e-3)
    lines = assert_like_trl(tmp_path, expected)
    assert list(summary["setup"]["nodes"]) == ["trainer"]
    assert summary["eval"]["loss"] < lines[0]["loss"] - 0.5
    assert "Held-out loss" in (folder.parent / "report.html").read_text()
    assert "36 demonstrations" in (folder / "README.md").read_text()


def test_kto_matches_trl_with_the_rarer_thumb_weighed_up_and_resumes(config, model, tmp_path):
    def interrupt(line):
        assert line["step"] != 3

    settings = config(*RUN, "loss.type=kto")
    with pytest.raises(AssertionError):
        prefray.train(settings, train_data=THUMBS, eval_data=ROWS[:9], callbacks=[interrupt])
    summary, folder = prefray.train(settings, train_data=THUMBS, eval_data=ROWS[:9])
    own = {"learning_rate": 3e-3, "undesirable_weight": 2.0}
    expected = train_with_trl(model, THUMBS, tmp_path / "trl", 6, "kto", **own)
    lines = assert_like_trl(tmp_path, expected, "kl", "rewards/chosen", "rewards/rejected")
    assert max(line["kl"] for line in lines) > 0.1
    assert summary["eval"]["accuracy"] > 0.9
    assert "18 thumbs" in (folder.parent / "report.html").read_text()


def test_a_reward_model_matches_trl(config, tmp_path):
    start = tmp_path / "classifier"
    shape = make_model(num_labels=1).config
    AutoModelForSequenceClassification.from_config(shape).save_pretrained(start)
    make_tokenizer().save_pretrained(start)
    settings = config(*RUN, f"model.name={start}", "model.head=reward", "loss.type=dpo")
    prefray.train(settings, train_data=ROWS)
    expected = train_with_trl(start, ROWS, tmp_path / "trl", 6, "reward", learning_rate=3e-3)
    assert_like_trl(tmp_path, expected)


@pytest.mark.parametrize(
    ("padding", "overrides"),
    [
        ("</s>", "data.chat_template=true loss.type=cdpo loss.epsilon=0.1"),
        ("<end>", "model.lora.rank=2 model.precision=bf16"),
    ],
)
def test_a_reward_model_scores_alike_as_a_classifier_and_as_a_judge(
    config, tmp_path, padding, overrides
):
    start, tokenizer = tmp_path / "start", make_tokenizer()
    tokenizer.pad_token = padding
    make_model(tie_word_embeddings=True).save_pretrained(start)
    tokenizer.save_pretrained(start)
    settings = config(*RUN, f"model.name={start}", "model.head=reward", *overrides.split())
    summary, folder = prefray.train(settings, train_data=ROWS, eval_data=ROWS[:4])
    assert summary["eval"]["rewards/margins"] > 0.05

    chat, tokenizer = settings.data.chat_template, AutoTokenizer.from_pretrained(folder)
    asked = [(row["prompt"], row["chosen"]) for row in ROWS[:4]]
    texts = [
        tokenizer.apply_chat_template([user(prompt), assistant(reply)], tokenize=False)
        if chat
        else prompt + reply + tokenizer.eos_token
        for prompt, reply in asked
    ]
    with torch.no_grad():
        inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        rewards = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[:, 0]
    assert rewards.mean().item() == pytest.approx(summary["eval"]["rewards/chosen"], abs=1e-5)
    judge = ClassifierJudge(locate(str(folder)), None, "fp32")
    judged = judge(
        [make_prompt(prompt, chat) for prompt, _ in asked], [reply for _, reply in asked]
    )
    assert judged == pytest.approx(rewards.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.type=sft online={}", "online cannot be used with loss.type=sft"),
        ("model.head=reward loss.type=orpo", "loss.type=orpo cannot be used with model.head"),
        ("model.head=reward reference.workers=2", "reference has no effect"),
        ("loss.type=sft loss.beta=0.3", "loss.beta has no effect on sft"),
        ("loss.desirable_weight=2", "desirable_weight has no effect on auto"),
        ("loss.type=simpo online.refresh_reference=2", "refresh_reference cannot be used"),
        ("online.judge={type: classifier, stage: reward}", "no effect without stages"),
        ("online.judge={type: classifier, name: MODEL, label: LABEL_1}", "no classifier"),
    ],
)
def test_check_refuses_what_cannot_work(config, model, overrides, message):
    split = overrides.replace("MODEL", str(model)).split(" ", 0 if "{t" in overrides else -1)
    with pytest.raises(prefray.PrefrayError, match=message):
        prefray.check(config(*split), train_data=ROWS)
