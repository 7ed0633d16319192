"""Skips for what the installed Ray is too old to have."""

from importlib.metadata import version

import pytest

from heliostat.ray_versions import SERVE_MOVES_REPLICAS_SINCE

RAY = tuple(int(part) for part in version("ray").split(".")[:2])
IS_OLDEST = RAY <= (2, 47)


def not_on_oldest_ray(lack):
    return pytest.mark.skipif(IS_OLDEST, reason=f"Ray {version('ray')} {lack}")


needs_serve_to_move_replicas = pytest.mark.skipif(
    RAY < SERVE_MOVES_REPLICAS_SINCE, reason=f"Serve in Ray {version('ray')} ignores a drain"
)
