"""`prefray audit`."""

import prefray
from prefray.commands.arguments import ConfigFile, Overrides
from prefray.config import load_config


def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Measure how noisy the labels are, and list those to check."""
    settings = load_config(config, overrides or ())
    prefray.audit(settings)
