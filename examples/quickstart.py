"""Teach a small chat model to answer briefly, and see its answers before and after.

Run it from the repository's root. Arguments are overrides, as for `prefray train`.
"""

import sys
import time

import prefray

output = f"output=runs/quickstart-{time.strftime('%Y%m%d-%H%M%S')}"
prefray.train(prefray.load_config("configs/quickstart.yaml", [output, *sys.argv[1:]]))
