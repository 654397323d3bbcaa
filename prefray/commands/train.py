"""`prefray train`."""

import prefray
from prefray.commands.arguments import Settings, config_and_overrides
from prefray.config import load_config
from prefray.config.stages import stages_of


def run(arguments: Settings = None) -> None:
    """Train a model, and write it with its metrics to the output folder."""
    settings = load_config(*config_and_overrides(arguments))
    stages_of(settings)  # So that a mistake in a stage also shows before torch loads.
    prefray.train(settings)
