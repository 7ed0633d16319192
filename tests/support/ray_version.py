"""Skips for what the installed Ray is too old to have."""

from importlib.metadata import version

import pytest

RAY = tuple(int(part) for part in version("ray").split(".")[:2])
IS_OLDEST = RAY <= (2, 47)


def not_on_oldest_ray(lack):
    return pytest.mark.skipif(IS_OLDEST, reason=f"Ray {version('ray')} {lack}")
