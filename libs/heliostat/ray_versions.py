"""The newest Ray that the tests run on, which is the one that `constraints.txt` pins."""

import re

NEWEST_TESTED = (2, 61)


def untested_warning(ray_version: str) -> str:
    """Empty unless the version is of a later minor release. Ray's nightly builds are 3.0.0.dev0."""
    release = re.match(r"([0-9]{1,6})\.([0-9]{1,6})", ray_version)
    if release is None or (int(release[1]), int(release[2])) <= NEWEST_TESTED:
        return ""
    tested = ".".join(map(str, NEWEST_TESTED))
    return (
        f"the cluster runs Ray {release[0]}, and the newest Ray that this Heliostat was tested "
        f"with is {tested}; scaling goes on, but upgrade Heliostat when you can"
    )
