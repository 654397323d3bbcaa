"""A sequence-classification model as the judge: a reward model, or a classifier and a label."""

import copy
import itertools
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)

from prefray.data.encode import Encoder
from prefray.data.messages import make_message
from prefray.data.prompts import Prompt
from prefray.data.render import Renderer
from prefray.errors import PrefrayError
from prefray.model import lora
from prefray.model.load import DTYPES, Precision, local_device, owned, read
from prefray.model.reward import ENDS_WITH_EOS
from prefray.model.source import ModelSource
from prefray.rollout.engines.tune import tune

BATCH_TOKENS = {"cpu": 512, "cuda": 16384}
HEAD = r"(score|classifier|classifier\.out_proj|classification_head\.out_proj)\.weight"


class ClassifierJudge:
    """Scores each reply with a sequence-classification model and any adapter on it."""

    pairwise = False

    def __init__(self, model: ModelSource, label: str | None, precision: Precision) -> None:
        self.label = label_index(model, label)
        options = {"dtype": DTYPES[precision], "config": classifier_config(model)}
        with model.unchanged():
            self.model = owned(read(model, AutoModelForSequenceClassification, **options))
            lora.adapt(self.model, model)
            self.model.to(local_device())
        self.tokenizer = model.tokenizer()
        self.tokenizer.truncation_side = "left"  # The reply matters more than the prompt's start.
        self.chat_tools = None
        if self.tokenizer.chat_template:  # A copy, as each call changes a tokenizer's settings.
            self.chat_tools = Renderer(self.tokenizer), Encoder(model.tokenizer())
        self.shape = self.model.config.get_text_config()
        positions = getattr(self.shape, "max_position_embeddings", None) or 0
        self.limit = min(self.tokenizer.model_max_length, positions if positions > 0 else 1 << 30)
        self.own_padding = self.shape.pad_token_id
        head = [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]
        scores = head.out_features == self.model.config.num_labels
        for weight in self.model.parameters() if model.adapter else []:  # The adapter is in fp32.
            if weight.requires_grad and not (scores and weight in set(head.parameters())):
                weight.data = weight.data.to(DTYPES[precision])
        if scores:  # bf16 has too few digits for them: close replies would tie.
            head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        tune(self.model)

    @torch.inference_mode()
    def __call__(self, prompts: list[Prompt], *replies: list[str]) -> list[float]:
        rows = [self.encoded(*each) for each in zip(prompts, replies[0], strict=True)]
        scores = torch.zeros(len(rows), dtype=torch.float64)
        lengths = [len(row["input_ids"]) for row in rows]
        for batch in of_like_length(lengths, BATCH_TOKENS[self.model.device.type]):
            scores[batch] = self.score(self.logits([rows[index] for index in batch])).cpu()
        return scores.tolist()

    def encoded(self, prompt: Prompt, reply: str) -> dict[str, list[int]]:
        """A chat takes the judge's own template, or else is a question and its answer."""
        if prompt.chat and self.chat_tools:
            render, encode = self.chat_tools
            turns = render.quote([*prompt.messages, make_message("assistant", reply)])
            text = render.template(turns, render.quote(prompt.template_options), opened=False)
            return {"input_ids": encode.texts([text])[0][-self.limit :].tolist()}
        texts = [prompt.text + "\n\n" * prompt.chat + reply]
        if getattr(self.shape, ENDS_WITH_EOS, False):
            ids = self.tokenizer.encode(texts[0], split_special_tokens=True)
            eos = [self.tokenizer.eos_token_id]
            return {"input_ids": (ids if ids[-1:] == eos else ids + eos)[-self.limit :]}
        if prompt.chat and self.tokenizer.sep_token:
            texts = [prompt.text, reply]
        quoted = {"split_special_tokens": True, "return_attention_mask": False}
        return dict(self.tokenizer(*texts, truncation=True, max_length=self.limit, **quoted))

    def logits(self, rows: list[dict[str, list[int]]]) -> Tensor:
        """A decoder scores its last token that is not padding, so the padding is the model's own.

        One that names none gets an id that ends no row.
        """
        if self.own_padding is None:
            ends = {row["input_ids"][-1] for row in rows}
            self.shape.pad_token_id = next(n for n in itertools.count() if n not in ends)
        side = "left" if self.shape.model_type == "xlnet" else "right"
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        inputs = {
            name: pad_sequence(
                [torch.tensor(row.get(name) or [0] * len(row["input_ids"])) for row in rows],
                batch_first=True,
                padding_value=self.shape.pad_token_id if name == "input_ids" else 0,
                padding_side=side,
            ).to(self.model.device)
            for name in set().union(*rows)
        }
        return self.model(**inputs).logits.double()

    def score(self, logits: Tensor) -> Tensor:
        if self.label is None:
            return logits[:, 0]
        independent = self.model.config.problem_type == "multi_label_classification"
        if self.model.config.problem_type == "regression":
            return logits[:, self.label]
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self.label]


def classifier_config(model: ModelSource) -> PreTrainedConfig:
    """The base of an adapter is often a language model, which says nothing of the labels."""
    config = copy.deepcopy(model.stored_config)
    if adapter := model.adapter:
        if adapter.file("config.json"):
            for name in ("id2label", "label2id", "problem_type"):
                setattr(config, name, getattr(adapter.stored_config, name))
        for name, shape in adapter.shapes.items():
            if re.fullmatch(HEAD, name) and shape[0] != config.num_labels:
                config.num_labels = shape[0]
    return config


def label_index(model: ModelSource, label: str | None) -> int | None:
    """Loads no model, so a wrong label shows before anything starts."""
    config = classifier_config(model)
    has_head = model.adapter and any(re.fullmatch(HEAD, name) for name in model.adapter.shapes)
    classes = config.architectures or ["Classification"]
    if not (has_head or any(re.search("Classification|Reward", name) for name in classes)):
        raise PrefrayError(
            f"the judge {(model.adapter or model).name} is a {classes[0]}, and no classifier."
            " Train one from it with model.head=reward, or serve it as a judge of type llm"
        )
    if config.num_labels == 1:
        if label is not None:
            raise PrefrayError(f"judge.label has no effect: {model.name} has a single output")
        return None
    for index, name in config.id2label.items():
        if label is not None and label.lower() in (name.lower(), str(index)):
            return int(index)
    raise PrefrayError(
        f"set judge.label to the label of {model.name} that marks a good reply:"
        f" {', '.join(config.id2label.values()):.300}"
    )


def of_like_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while waiting:
        count = max(1, budget // max(1, lengths[waiting[0]]))
        yield waiting[:count]
        waiting = waiting[count:]
