"""Random models and made-up rows, for the benchmarks that need no download."""

import json
import random

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = (" green", " blue", " cat", " dog", " bird", " runs", " sleeps", " sings")
"""Each is one token, as is any single letter."""
TINY = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def save_llama(folder, **shape):
    torch.manual_seed(0)
    config = LlamaConfig(**TINY | HEADS | shape, bos_token_id=None, eos_token_id=0, pad_token_id=0)
    LlamaForCausalLM(config).save_pretrained(folder)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(WORDS, min_frequency=1, special_tokens=["</s>"], show_progress=False)
    ends = {"eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **ends).save_pretrained(folder)
    return folder


def short_rows(count):
    draw = random.Random(0)

    def words():
        return "".join(draw.choices(WORDS[:6], k=draw.randint(1, 5)))

    return [
        {
            "prompt": f"0.{n}{words()}:",
            "chosen": f"{words()} sings",
            "rejected": f"{words()} sleeps",
        }
        for n in range(count)
    ]


def save_rows(folder, rows):
    (path := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path
