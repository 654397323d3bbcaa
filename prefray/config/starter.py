"""A short, commented config for a user to start from."""

from collections.abc import Sequence

import yaml

from prefray.config.load import Loader, overridden, validated
from prefray.config.loss import LossConfig
from prefray.config.schema import TrainConfig
from prefray.config.stages import stages_of

SETTINGS = {
    "output": "runs/first",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {"train": "pairs.jsonl"},
    "loss": {"type": LossConfig().type},
    "train": {"batch_size": str(TrainConfig().batch_size)},
}
COMMENTS = {
    "output": "Where the run is written. The same command resumes it.",
    "model": "A hub id or a folder. Add `lora: {}` to train an adapter in place of all weights.",
    "data": "A file, a folder or a hub id. A little of it is held out, if there is enough.",
    "loss": "For pairs, `auto` is DPO that allows for wrong labels. Demonstrations take `sft`,"
    " and thumbs `kto`.",
    "train": "The batch is over all workers. Add `epochs` or `learning_rate` to choose them.",
}


class Dumper(yaml.SafeDumper):
    """Quotes only what `Loader` would not read as text."""

    yaml_implicit_resolvers = Loader.yaml_implicit_resolvers


def starter_config(overrides: Sequence[str]) -> str:
    tree = overridden(SETTINGS, overrides)
    stages_of(validated(tree))
    return "\n".join(
        (f"# {COMMENTS[key]}\n" if key in COMMENTS else "")
        + yaml.dump({key: value}, Dumper=Dumper, sort_keys=False, allow_unicode=True)
        for key, value in tree.items()
    )
