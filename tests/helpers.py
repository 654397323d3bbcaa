"""Tiny models, tokenizers and data, and oracles that share no code with prefray's scoring."""

import json
import random
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from prefray.backends.base import PolicySpec
from prefray.config import DataConfig
from prefray.data.account import account
from prefray.data.groups import Group, Reply
from prefray.data.pairs import Pair
from prefray.data.prepare import Preparer
from prefray.model.objective import PairObjective
from prefray.workers.trainer import TrainerWorker

VOCABULARY = 384
WORDS = [
    "red",
    "green",
    "blue",
    "cat",
    "dog",
    "bird",
    "runs",
    "sleeps",
    "sings",
    "Total",
    "7",
    "euros",
]
CHATML = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


@cache
def trained_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<turn>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        [" ".join(WORDS * 2), "Human: Assistant: user assistant (unknown)"], trainer
    )
    return backend.to_str()


def make_tokenizer(template=CHATML, adds=None):
    """`adds` is what the tokenizer does to plain text, such as "<s> $A"."""
    backend = Tokenizer.from_str(trained_bpe())
    if adds:
        backend.post_processor = processors.TemplateProcessing(
            adds, special_tokens=[("<s>", 0), ("</s>", 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def make_model(family="llama", seed=0, **settings):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    torch.manual_seed(seed)
    shape = {name: value for name, value in (shape | settings).items() if value is not None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape)).eval()


def save_model(folder, *args, **settings):
    make_model(*args, **settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_pair(prompt, chosen, rejected, row=0, **facts):
    replies = (
        Reply(np.array(ids, np.int32), np.ones(len(ids), bool)) for ids in (chosen, rejected)
    )
    return Pair(row, np.array(prompt, np.int32), *replies, **facts)


def random_pairs(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        make_pair(*(rng.integers(4, VOCABULARY, n) for n in sizes), row=row)
        for row, sizes in enumerate(lengths)
    ]


def groups_of(pairs):
    return [Group(pair.row, pair.prompt, pair.replies) for pair in pairs]


def by_pair(score, pairs):
    """What a function that scores groups gives for these pairs, with a row for each."""
    return score(groups_of(pairs)).reshape(-1, 2)


def make_trainer(source, precision, max_length, config, loss=None):
    policy = PolicySpec.of(config, source, precision, max_length)
    return TrainerWorker(policy, PairObjective(config.loss, loss))


def own_logps(model, pairs):
    """Each sequence alone, through the model's own forward."""

    def one(pair, reply):
        ids = torch.from_numpy(np.concatenate([pair.prompt, reply.ids])).long().to(model.device)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, len(pair.prompt) - 1 :]
        logps = logits.float().log_softmax(-1).gather(1, ids[len(pair.prompt) :, None])
        return logps[torch.from_numpy(reply.scored)].sum()

    return torch.stack([one(pair, reply) for pair in pairs for reply in pair.replies]).view(-1, 2)


def gradient(model):
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def text_rows(count, seed=0):
    """Distinct prompts; the chosen reply ends in "sings" and the rejected one in "sleeps"."""
    rng = random.Random(seed)

    def words():
        return "".join(f" {rng.choice(WORDS[:7])}" for _ in range(rng.randint(1, 5)))

    return [
        {
            "prompt": f"{seed}.{row}{words()}:",
            "chosen": words() + " sings",
            "rejected": words() + " sleeps",
        }
        for row in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def prepare(source, tokenizer=None, cache=None, purpose="train", **settings):
    """The pairs and the account of a list of rows, or of what `data.train` may name."""
    tokenizer = tokenizer or make_tokenizer()
    rows = source if isinstance(source, list) else None
    config = DataConfig(train=None if rows is not None else source, **settings)
    read = Preparer(config, tokenizer, config.max_length, cache).read(config.train, purpose, rows)
    return read.pairs, account(read, tokenizer)


def decoded(source, tokenizer=None, **settings):
    """Each pair as (prompt, chosen, rejected), with only the scored text of the replies."""
    tokenizer = tokenizer or make_tokenizer()
    return [
        tuple(tokenizer.decode(ids) for ids in (p.prompt, *(r.ids[r.scored] for r in p.replies)))
        for p in prepare(source, tokenizer, **settings)[0]
    ]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}
