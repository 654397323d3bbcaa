"""The `online` section, and `eval.win_rate`, which has its generators and its judge."""

import json
import math
import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from prefray.config.base import Name, RoleConfig
from prefray.config.data import Sources
from prefray.errors.redact import remember

LITERAL = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?")
JUDGE_SETTINGS = {
    "function": ("path", "options", "gpus"),
    "classifier": ("name", "stage", "label", "gpus"),
    "llm": (
        "name",
        "url",
        "api_key_env",
        "criteria",
        "concurrency",
        "timeout",
        "retries",
        "options",
    ),
}


def as_written(value: object) -> object:
    """The config's reader leaves scalars as text for a schema to read, and options have none."""
    if isinstance(value, dict):
        return {name: as_written(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if isinstance(value, str) and LITERAL.fullmatch(value):
        return json.loads(value)
    return value


class JudgeConfig(RoleConfig):
    """Who says which reply is better."""

    type: Literal["function", "classifier", "llm"] = "function"
    """Python code, a sequence-classification model, or a model behind an OpenAI-compatible URL."""
    path: Name | None = None
    """function: `file.py:name` or `package.module:name`, of a function or a class."""
    options: dict[str, object] = {}
    """function: keyword arguments for a class's constructor, or for each call of a function.
    llm: further fields of each request, such as `max_tokens`."""
    name: Name | None = None
    """classifier: a hub id or a folder. llm: the model's name at the endpoint."""
    stage: Name | None = None
    """classifier: in place of `name`, an earlier stage that trains a reward model."""
    label: Name | None = None
    """classifier: the label whose probability is the score. A model with one output needs none."""
    url: Name | None = None
    """llm: the endpoint's base, such as `http://localhost:8000/v1`."""
    api_key_env: Name | None = None
    """llm: the name of the environment variable that holds the key. By default `OPENAI_API_KEY`,
    but only for OpenAI itself and for localhost."""
    criteria: Name = "Prefer the reply that is more helpful, correct and harmless."
    """llm: what makes one reply better than another."""
    concurrency: PositiveInt = 16
    """llm: the most requests in flight, for each worker."""
    timeout: PositiveFloat = 60.0
    """llm: seconds allowed for one request."""
    retries: NonNegativeInt = 2
    """llm: further tries of a request that times out or is turned away for the moment."""
    gpus: NonNegativeInt | None = None
    """For each worker. By default a classifier gets one or a share of one, and a function none."""
    max_failures: PositiveInt = 3
    """Stop the run after this many batches in a row that have failed judgements and no pair."""

    @field_validator("options")
    @classmethod
    def typed(cls, options: dict[str, object]) -> dict[str, object]:
        remember(options)
        return {name: as_written(value) for name, value in options.items()}

    @model_validator(mode="after")
    def fit_the_type(self) -> Self:
        for kind, names in JUDGE_SETTINGS.items():
            for name in names:
                is_set = getattr(self, name) != JudgeConfig.model_fields[name].default
                if is_set and name not in JUDGE_SETTINGS[self.type]:
                    raise ValueError(f"judge.{name} is for a judge of type {kind}, not {self.type}")
        if self.name and self.stage:
            raise ValueError("give judge.name or judge.stage, not both")
        for name in () if self.stage else ("name", "url"):
            if name in JUDGE_SETTINGS[self.type] and getattr(self, name) is None:
                raise ValueError(f"a judge of type {self.type} needs judge.{name}")
        if self.path and not re.fullmatch(r".+:\w+", self.path):
            raise ValueError(f"judge.path looks like rewards.py:score, not {self.path}")
        return self

    @model_validator(mode="after")
    def holds_no_secret(self) -> Self:
        """The config is saved with the run. These messages must not repeat the value either."""
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError("judge.api_key_env should be a variable's name in capitals, not a key")
        if self.url:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("judge.url looks like http://localhost:8000/v1")
            if "@" in parts.netloc or parts.query:
                raise ValueError("judge.url may hold no password or query; see judge.api_key_env")
        return self


class GenerationConfig(RoleConfig):
    """Who writes replies, how, and who judges them."""

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` takes vLLM on a GPU where it is installed, and otherwise transformers."""
    tensor_parallel: PositiveInt = 1
    """vLLM: the GPUs, on one node, over which each generator spreads its model."""
    gpu_memory: Annotated[float, Field(gt=0, lt=1)] | None = None
    """vLLM: the share of a GPU's memory that it takes while awake. By default 0.85 of a GPU of
    its own, and up to 0.3 of one that it shares."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in a reply. With its prompt, a reply also fits in `data.max_length`."""
    temperature: PositiveFloat = 1.0
    """Divides the logits before sampling."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that make up this much probability."""
    eval_prompts: PositiveInt = 256
    """The most held-out prompts on which the win rate is measured."""
    judge: JudgeConfig = JudgeConfig()
    """Who says which reply is better."""

    @model_validator(mode="after")
    def fit_the_engine(self) -> Self:
        if self.engine == "transformers" and (self.tensor_parallel > 1 or self.gpu_memory):
            raise ValueError("tensor_parallel and gpu_memory have no effect on transformers")
        return self


class OnlineConfig(GenerationConfig):
    """How the policy's own replies become pairs to train on."""

    samples: Annotated[int, Field(ge=2, le=64)] = 4
    """Replies to each prompt."""
    pairs: Literal["best_worst", "all"] = "best_worst"
    """One pair from each prompt's best and worst reply, or a pair from every two of them."""
    max_staleness: NonNegativeInt = 1
    """The most updates between the weights that write a pair and those that train on it. 0 is
    strictly on-policy; above it, generation overlaps training."""
    unfinished_penalty: NonNegativeFloat = 0.0
    """Taken from the score of a reply that reaches the length limit without ending."""
    offline_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each batch that comes from offline pairs."""
    offline_data: Sources = []
    """Where those pairs are. By default, in `data.train`."""
    refresh_reference: PositiveInt | None = None
    """Updates between copies of the policy into the reference, as in iterative DPO."""
    save_pairs: bool = True
    """Write the generated pairs to `pairs.jsonl`, in a form that offline training reads."""

    @model_validator(mode="after")
    def uses_its_offline_data(self) -> Self:
        if self.offline_data and not self.offline_share:
            raise ValueError("online.offline_data has no effect without online.offline_share")
        return self

    @property
    def pairs_per_prompt(self) -> int:
        return math.comb(self.samples, 2) if self.pairs == "all" else 1
