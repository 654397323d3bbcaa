"""`prefray train`."""

import prefray
from prefray.commands.arguments import Settings, file_and_overrides
from prefray.config import load_config
from prefray.config.stages import stages_of


def run(arguments: Settings = None) -> None:
    """Train a model, and write it with its metrics to the output folder."""
    settings = load_config(*file_and_overrides(arguments))
    stages_of(settings)
    prefray.train(settings)
