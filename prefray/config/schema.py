"""Every setting, with its default and its limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from prefray.config.base import Name, RoleConfig, Section
from prefray.config.data import DataConfig
from prefray.config.loss import LossConfig, NoiseConfig
from prefray.config.online import GenerationConfig, OnlineConfig
from prefray.losses import LOSSES


class LoraConfig(Section):
    """The adapter to train."""

    DEFAULT_RANK: ClassVar = 16

    rank: PositiveInt | None = None
    """A new adapter's rank; 16 by default."""
    alpha: PositiveFloat | None = None
    """Its changes are scaled by alpha over rank. By default, twice the rank."""
    targets: list[Name] = []
    """Layers to adapt, such as `[q_proj, v_proj]`. By default, all linear ones but the head."""
    merge: bool = False
    """Export the whole model with the adapter added in, in place of the adapter."""


class ModelConfig(Section):
    """The model to train."""

    name: Name
    """A hub id or a folder, of a model or of a LoRA adapter to go on training."""
    revision: Name | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    chat_template: Name | None = None
    """A Jinja file, or a model to take the chat template from. It is exported with the model."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is bf16 where the hardware has it. Master weights are always fp32."""
    head: Literal["language", "reward"] = "language"
    """`reward` trains a reward model, which gives each reply one number."""
    lora: LoraConfig | None = None
    """Train a LoRA adapter in place of all weights. `{}` takes the defaults."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen base of a LoRA run in four bits, as in [QLoRA](models.md#qlora)."""

    @model_validator(mode="after")
    def quantises_a_frozen_base(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("model.quantize is for a frozen base, so it needs model.lora={}")
        return self


class TrainConfig(Section):
    """The optimizer and the length of the run."""

    batch_size: PositiveInt = 32
    """Pairs, demonstrations or thumbs in an update, over all workers. An epoch's last batch may
    be smaller."""
    batch_unit: Literal["pair", "row"] = "pair"
    """With `row`, a batch has all the pairs of `train.batch_size` rows, so a row with many
    replies is scored once an epoch."""
    epochs: PositiveInt | None = None
    """1 by default; unlimited if only `train.max_steps` is set."""
    max_steps: PositiveInt | None = None
    """With `train.epochs` too, the run ends at the first."""
    learning_rate: PositiveFloat | None = None
    """For AdamW, with torch's default betas and eps. By default it
    [follows from the loss, LoRA and the model's size](runs.md#the-learning-rate)."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of the updates, rounded up. As in transformers, warm-up starts from 0."""
    weight_decay: NonNegativeFloat = 0.0
    """Not applied to biases and norms."""
    max_grad_norm: PositiveFloat | None = 1.0
    """`null` turns clipping off."""

    @model_validator(mode="after")
    def has_an_end(self) -> Self:
        if self.epochs is None and self.max_steps is None:
            self.derive("epochs", 1)
        return self

    @property
    def is_open_ended(self) -> bool:
        """Whether the updates made so far do not depend on how many follow."""
        return self.schedule == "constant" and not self.warmup


class EvalConfig(Section):
    """When and how to evaluate."""

    every: PositiveInt | None = None
    """Updates between evaluations; by default a quarter of the run, or an epoch if that is
    shorter. There is always one at the end."""
    win_rate: GenerationConfig | None = None
    """For an offline run: the generators and the judge that measure its win rate."""


class TrainerConfig(RoleConfig):
    """The actors that train."""

    gpus: Annotated[int, Field(ge=0, le=1)] | None = None
    """For each worker. By default 1 if the cluster has GPUs."""
    backend: Literal["torch", "deepspeed"] = "torch"
    """With several workers, `torch` shards the model with FSDP2."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] | None = None
    """For DeepSpeed; 3 by default."""
    offload: bool = False
    """For DeepSpeed: keep the optimizer's state in CPU memory."""
    tokens_per_pack: PositiveInt | None = None
    """The token budget of a forward pass; by default, from the free memory. It changes results
    only by rounding."""
    recompute: bool | None = None
    """Recompute activations going backward; by default, if memory is short."""
    compile: bool = True
    """On a GPU, compile the layers of the trainer and the reference. That takes a minute or two,
    which a short run may not win back."""

    @model_validator(mode="after")
    def fit_the_backend(self) -> Self:
        if self.backend == "deepspeed" and not self.zero_stage:
            self.derive("zero_stage", 3)
        elif self.backend == "torch" and (self.zero_stage or self.offload):
            name = "zero_stage" if self.zero_stage else "offload"
            raise ValueError(f"trainer.{name} has no effect unless trainer.backend is deepspeed")
        return self

    @property
    def is_distributed(self) -> bool:
        return self.workers > 1 or self.backend == "deepspeed"


class ReferenceConfig(RoleConfig):
    """The reference model and its actors."""

    workers: PositiveInt | None = None  # type: ignore[assignment]
    """Actors in this role. Setting it, or any other of this role's resources but `gpus`, gives the
    reference [devices of its own](cluster.md#the-reference). By default it has the trainer's."""
    name: Name | None = None
    """Another model with the same vocabulary. By default, the policy as it starts."""
    revision: Name | None = None
    """For `reference.name` on the hub."""
    gpus: NonNegativeInt | None = None
    """For each worker, which spreads its layers over them. By default one or a share of one."""


class CheckpointConfig(Section):
    """When to save checkpoints, and how many to keep."""

    every: PositiveInt | None = 200
    """Updates between checkpoints. With `null`, one is saved only when the run is stopped."""
    keep: PositiveInt = 2
    """How many of the newest to keep. The best one is kept besides."""


class ClusterConfig(Section):
    """How long to wait for the cluster, and how often to recover."""

    wait: NonNegativeFloat | None = None
    """Seconds to wait for nodes or busy resources. By default 900 on an autoscaling cluster;
    on another, 30 for what is busy and none for what is absent."""
    timeout: PositiveFloat = 3600
    """Seconds after which an actor that has not answered counts as dead. Saving, resuming and
    exporting get ten times as long."""
    restarts: NonNegativeInt = 5
    """How often a run rebuilds lost actors before it gives up."""


class Config(Section):
    """All the settings of a run."""

    output: Name
    """A folder or an object-store URL. If it holds this same run, the run resumes."""
    cache_dir: Name | None = "~/.cache/prefray"
    """For tokens and reference scores. `null` turns the cache off."""
    seed: NonNegativeInt = 0
    """Decides the order of the pairs, the evaluation share, a new adapter and all samples."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Where else to send the metrics. Each needs the extra of its name."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    noise: NoiseConfig = NoiseConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    trainer: TrainerConfig = TrainerConfig()
    reference: ReferenceConfig = ReferenceConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    online: OnlineConfig | None = None
    """Train on pairs that the policy writes. Absent for offline training."""
    stages: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]*$")], dict[str, Any] | None] = {}
    """[Runs to make in turn](stages.md), by name. Each has its own overrides of all the rest."""

    @field_validator("cache_dir")
    @classmethod
    def is_a_folder(cls, path: str | None) -> str | None:
        if path and "://" in path:
            raise ValueError("should be a folder, not a URL")
        return path

    @model_validator(mode="after")
    def uses_its_sections(self) -> Self:
        # A config that was saved in format 1 has one worker, whether it is used or not.
        unset = (ReferenceConfig(), ReferenceConfig(workers=1))
        if not self.uses_reference and self.reference not in unset:
            raise ValueError(f"reference has no effect: {self.kind} uses none")
        if self.reference.revision and not self.reference.name:
            raise ValueError("reference.revision has no effect without reference.name")
        if self.online and self.train.batch_unit == "row":
            raise ValueError("train.batch_unit has no effect: an online batch has whole prompts")
        if self.online and self.eval.win_rate:
            raise ValueError("eval.win_rate has no effect: an online run uses its online section")
        return self

    @model_validator(mode="after")
    def fits_its_loss(self) -> Self:
        loss, formula = self.loss, LOSSES.get(self.loss.type)
        any_score = bool(formula and not formula.needs_probabilities)
        refused = {
            "online": self.online and (self.is_reward or not formula),
            "eval.win_rate": self.eval.win_rate and self.is_reward,
            "noise.correct_length_bias": self.noise.correct_length_bias and not any_score,
            f"loss.type={loss.type}": self.is_reward and not any_score,
            "loss.sft_weight": self.is_reward and loss.sft_weight,
            "loss.length_average": self.is_reward and loss.length_average,
            "online.refresh_reference": self.online
            and self.online.refresh_reference
            and not self.uses_reference,
        }
        if found := [name for name, is_refused in refused.items() if is_refused]:
            raise ValueError(f"{found[0]} cannot be used with {self.kind}")
        if self.is_reward and "beta" not in loss.model_fields_set:
            loss.derive("beta", 1.0)
        return self

    @property
    def is_reward(self) -> bool:
        return self.model.head == "reward"

    @property
    def kind(self) -> str:
        """The setting that says what is trained, for messages."""
        return "model.head=reward" if self.is_reward else f"loss.type={self.loss.type}"

    @property
    def uses_reference(self) -> bool:
        if formula := LOSSES.get(self.loss.type):
            return not (formula.reference_free or self.is_reward)
        return self.loss.type == "kto"

    @property
    def is_own_reference(self) -> bool:
        """Whether the reference is the starting model."""
        return self.uses_reference and not self.reference.name

    @property
    def starts_at_chance(self) -> bool:
        """As a model does against itself as the reference, or with a new head."""
        return self.is_own_reference or self.is_reward

    @property
    def reference_runs(self) -> Literal["first", "beside", "in the trainer"] | None:
        """Before training, beside it, or as the trainer's base with the adapter off."""
        if not self.uses_reference:
            return None
        own = self.reference
        is_elsewhere = own.gpus == 0 or (own.gpus and self.trainer.gpus == 0)
        if own.workers or own.cpus or own.labels or own.accelerator or is_elsewhere:
            return "beside"
        if not self.online:
            return "first"
        is_base = self.model.lora and not (own.name or own.gpus or self.online.refresh_reference)
        return "in the trainer" if is_base else "beside"

    @property
    def generation(self) -> GenerationConfig | None:
        return self.online or self.eval.win_rate
