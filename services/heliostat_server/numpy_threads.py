"""Loads numpy without its pool of threads."""

import importlib
import os

_THREADS = "OPENBLAS_NUM_THREADS"


def load_numpy() -> None:
    """Call this before the planner is imported.

    Its arrays are small, so the pool, which has a thread for each of the host's cores, would only
    spin. The variable is taken back afterwards, since Ray nodes inherit our environment.
    """
    if _THREADS not in os.environ:
        os.environ[_THREADS] = "1"
        try:
            importlib.import_module("numpy")
        finally:
            del os.environ[_THREADS]
