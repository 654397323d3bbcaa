"""The `stages` section: one config for each of several runs that build on each other."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from prefray.config.load import load_config
from prefray.config.loss import OWN_SETTINGS
from prefray.config.schema import Config
from prefray.errors import PrefrayError, explained
from prefray.losses import LOSSES


class Stage(NamedTuple):
    """One run of several. Its config names the model that the first of its line starts from."""

    name: str
    config: Config
    start: str | None
    """The earlier stage whose model it really starts from."""

    @property
    def judge(self) -> str | None:
        """The earlier stage whose reward model judges it."""
        return self.config.generation.judge.stage if self.config.generation else None

    def settings(self, start: str | None, judge: dict[str, Any]) -> Config:
        """Its config with the folder of the model to start from, and the judge's settings."""
        tree = self.config.as_given()
        if start:
            tree["model"] |= {"name": start, "revision": None}
        if self.judge:
            section = tree.get("online") or tree["eval"]["win_rate"]
            section["judge"] |= {"stage": None} | judge
        if tree["model"].get("lora"):  # An adapter would depend on another stage's folder.
            tree["model"]["lora"]["merge"] = True
        return load_config(tree)


def in_stage(name: str) -> AbstractContextManager[None]:
    return explained(f"stage {name}", PrefrayError)


def stages_of(config: Config) -> list[Stage]:
    stages: list[Stage] = []
    for name, overrides in config.stages.items():
        with in_stage(name):
            stages.append(next_stage(config, name, overrides or {}, stages))
    return stages


def next_stage(base: Config, name: str, overrides: dict[str, Any], earlier: list[Stage]) -> Stage:
    if name.lower() == "backup":
        raise PrefrayError("that folder of the output is prefray's own; choose another name")
    if own := overrides.keys() & {"output", "stages"}:
        raise PrefrayError(f"{min(own)} cannot be set for one stage")
    inherited = base.as_given()
    inherited.update(output=f"{base.output.rstrip('/')}/{name}", stages={})
    leave_out_unused(inherited, merged(inherited, overrides))
    policy = next((stage for stage in reversed(earlier) if not stage.config.is_reward), None)
    if policy:
        start = policy.config.model
        inherited["model"] |= {"name": start.name, "revision": start.revision}
    has_own_model = isinstance(overrides.get("model"), dict) and "name" in overrides["model"]
    if has_own_model:
        inherited["model"]["revision"] = None
    config = load_config(merged(inherited, overrides))
    stage = Stage(name, config, policy.name if policy and not has_own_model else None)
    if stage.judge not in [None, *(s.name for s in earlier if s.config.is_reward)]:
        raise PrefrayError(f"judge.stage is {stage.judge}, which is no earlier reward model")
    return stage


def leave_out_unused(inherited: dict[str, Any], stage: dict[str, Any]) -> None:
    """Remove what the top of the file has for other stages, and this one has no use for."""
    match stage:
        case {"loss": {"type": str(kind)}, "model": {"head": head}}:
            formula, is_reward = LOSSES.get(kind := kind.lower()), head == "reward"
        case _:
            return  # It is no valid config, as loading it will say.
    if not formula:
        kept = ("type", *OWN_SETTINGS.get(kind, ()))
        inherited["loss"] = {k: v for k, v in inherited["loss"].items() if k in kept}
        del inherited["noise"]
    for name in ("beta", "sft_weight", "length_average") if is_reward else ():
        inherited["loss"].pop(name, None)
    if is_reward or kind == "sft" or (formula and formula.reference_free):
        del inherited["reference"]


def merged(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: merged(base.get(key), value) for key, value in overrides.items()}


def refuse_stages(config: Config) -> None:
    if config.stages:
        raise PrefrayError(
            "this takes the config of one run, and not stages. A stage that has run has its own,"
            f" such as {config.output.rstrip('/')}/{next(iter(config.stages))}/config.yaml"
        )
