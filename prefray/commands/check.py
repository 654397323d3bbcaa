"""`prefray check`."""

import json

import prefray
from prefray.commands.arguments import AsJson, Settings, config_and_overrides
from prefray.config.load import load_to_check
from prefray.errors.redact import redact_tree


def run(arguments: Settings = None, as_json: AsJson = False) -> None:
    """Check the config, the data and the placement, without loading weights."""
    settings = load_to_check(*config_and_overrides(arguments))
    result = prefray.check(settings)
    if as_json:
        print(json.dumps(redact_tree(result)))
    else:
        from prefray.report.check import show_check

        show_check(result)
