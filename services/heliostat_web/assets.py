"""The stylesheet, the scripts and the icon, all of which come from the package."""

import base64
import functools
import gzip
import hashlib
from importlib.resources import files
from typing import NamedTuple

PLOTLY = "plotly.min.js"
MEDIA_TYPES = {
    "site.css": "text/css",
    "theme.js": "text/javascript",
    "charts.js": "text/javascript",
    "live.js": "text/javascript",
    "icon.svg": "image/svg+xml",
    PLOTLY: "text/javascript",
}


class Asset(NamedTuple):
    content: bytes
    version: str


@functools.cache
def asset(name: str) -> Asset:
    # `hatch_build.py` puts plotly.js there.
    folder = files("heliostat_plotly") if name == PLOTLY else files("heliostat_web") / "static"
    content = (folder / name).read_bytes()
    return Asset(content, hashlib.sha256(content).hexdigest()[:12])


@functools.cache
def compressed(name: str) -> bytes:
    return gzip.compress(asset(name).content, 6)


def url_of(name: str) -> str:
    """It changes with the content, so a browser can keep the file for good."""
    return f"/static/{name}?v={asset(name).version}"


def csp_source(content: str) -> str:
    """What lets this inline script or style through a content security policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


# plotly.js fills an empty style element through the CSSOM.
PLOTLY_STYLE = csp_source("")
