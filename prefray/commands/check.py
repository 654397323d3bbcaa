"""`prefray check`."""

import json

import prefray
from prefray.commands.arguments import AsJson, ConfigFile, Overrides
from prefray.config import load_config
from prefray.errors.redact import redact_tree


def run(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check the config, the data and the placement, without loading weights."""
    settings = load_config(config, overrides or ())
    result = prefray.check(settings)
    if as_json:
        print(json.dumps(redact_tree(result)))
    else:
        from prefray.report.check import show_check

        show_check(result)
