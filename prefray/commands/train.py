"""`prefray train`."""

import prefray
from prefray.commands.arguments import ConfigFile, Overrides
from prefray.config import load_config
from prefray.config.stages import stages_of


def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, and write it with its metrics to the output folder."""
    settings = load_config(config, overrides or ())
    stages_of(settings)
    prefray.train(settings)
