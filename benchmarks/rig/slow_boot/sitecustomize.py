"""Makes a node of the `process` provider take as long to boot as its type should.

The node's launcher prepares everything and then replaces itself with the raylet. It waits just
before that step, so the preparation counts towards the boot time, however long it takes.
"""

import json
import os
import sys
import time

BOOT_TIMES_VARIABLE = "BENCHMARK_BOOT_TIMES_S"
"""A JSON object with the seconds for each node type."""
_LAUNCHER = "heliostat_instances.providers.process.launcher"


def _wait_before_exec(event: str, _: object) -> None:
    if event != "os.exec":
        return
    # Every Python process loads this module, and only a launcher should pay for the import.
    from heliostat_instances.providers.process.process_tag import MARKER_VARIABLE, ProcessTag

    tag = ProcessTag.decode(os.environ[MARKER_VARIABLE])
    assert tag is not None
    boot_s = json.loads(os.environ[BOOT_TIMES_VARIABLE])[tag.node_type]
    time.sleep(max(tag.create_time_s + boot_s - time.time(), 0))


if _LAUNCHER in sys.orig_argv:
    sys.addaudithook(_wait_before_exec)
