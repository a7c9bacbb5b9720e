"""The process that runs one part. `running.py` starts it.

python -m scripts.gpu.check.child MODULE:FUNCTION ROWS_FILE [--toy]
"""

import json
import pkgutil
import sys

from scripts.gpu.check import Rows


def machine(toy: bool) -> Rows:
    import jax  # It is imported here, so that the module itself starts at once.

    device = jax.devices()[0]
    yield {"platform": device.platform, "card": device.device_kind, "jax": jax.__version__}


if __name__ == "__main__":
    function, rows_path, *flags = sys.argv[1:]
    # The file is line-buffered, so that a crash keeps the rows before it.
    with open(rows_path, "w", buffering=1) as rows:
        for row in pkgutil.resolve_name(function)("--toy" in flags):
            print(json.dumps(row), file=rows)
