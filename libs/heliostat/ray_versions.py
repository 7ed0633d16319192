"""The versions of Ray that Heliostat tells apart."""

import re

# The newest Ray that the tests run on, which is the one that `constraints.txt` pins.
NEWEST_TESTED = (2, 61)
# Before this version, Ray Serve leaves its replicas on a draining node.
SERVE_MOVES_REPLICAS_SINCE = (2, 60)
# From this version, Ray Serve's pack scheduling also moves running replicas onto fewer nodes.
SERVE_COMPACTS_SINCE = (2, 60)
LABEL_SELECTORS_SINCE = (2, 49)

_RELEASE = re.compile(r"([0-9]{1,6})\.([0-9]{1,6})")


def is_at_least(ray_version: str, oldest: tuple[int, int]) -> bool:
    release = _RELEASE.match(ray_version)
    return release is not None and (int(release[1]), int(release[2])) >= oldest


def serve_moves_replicas(ray_version: str) -> bool:
    return is_at_least(ray_version, SERVE_MOVES_REPLICAS_SINCE)


def untested_warning(ray_version: str) -> str:
    """Empty unless the version is of a later minor release. Ray's nightly builds are 3.0.0.dev0."""
    release = _RELEASE.match(ray_version)
    if release is None or (int(release[1]), int(release[2])) <= NEWEST_TESTED:
        return ""
    tested = ".".join(map(str, NEWEST_TESTED))
    return (
        f"the cluster runs Ray {release[0]}, and the newest Ray that this Heliostat was tested "
        f"with is {tested}; scaling goes on, but upgrade Heliostat when you can"
    )
