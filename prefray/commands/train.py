"""`prefray train`."""

import prefray
from prefray.commands.arguments import ConfigFile, Overrides
from prefray.config import load_config


def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, and write it with its metrics to the output folder."""
    settings = load_config(config, overrides or ())
    prefray.train(settings)
