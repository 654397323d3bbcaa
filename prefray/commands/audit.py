"""`prefray audit`."""

import prefray
from prefray.commands.arguments import Settings, config_and_overrides
from prefray.config import load_config


def run(arguments: Settings = None) -> None:
    """Measure how noisy the labels are, and list those to check."""
    settings = load_config(*config_and_overrides(arguments))
    prefray.audit(settings)
