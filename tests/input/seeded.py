"""Hypothesis with the same examples on every run, and nothing kept between runs."""

import os

from hypothesis import HealthCheck, settings

# For a longer search than the suite has time for.
EFFORT = int(os.environ.get("PROPERTY_EFFORT", "1"))


def seeded(examples):
    return settings(
        max_examples=examples * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
