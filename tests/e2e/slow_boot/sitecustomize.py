"""On a node's `PYTHONPATH`, keeps Ray from starting for as long as the file `E2E_BOOT_HOLD` exists.

A local node joins within seconds. This gives a test the long start of a cloud machine.
"""

import os
import sys
import time
from pathlib import Path

HOLD = Path(os.environ["E2E_BOOT_HOLD"])


def _hold_ray(event, arguments):
    if event == "import" and arguments[0] == "ray":
        while HOLD.exists():
            time.sleep(0.05)


if "RAY_CLOUD_INSTANCE_ID" in os.environ and HOLD.exists():
    sys.addaudithook(_hold_ray)
