"""Runs the `heliostat` program that it is given, without the minutes that consolidation waits.

Which nodes are closed, and how, stays as it is by default.
"""

import runpy
import sys
from unittest.mock import patch

from heliostat.planner.disruption import consolidation
from heliostat.planner.disruption.moves import Move
from heliostat_autoscaler import actor_cache

SOON_S = 2.0

if __name__ == "__main__":
    del sys.argv[0]
    with (
        patch.multiple(consolidation, SEARCH_EVERY_S=SOON_S, SEARCH_RARELY_S=SOON_S),
        patch.object(Move, "due_s", 0.0),
        patch.object(actor_cache, "MAX_AGE_S", SOON_S),
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")
