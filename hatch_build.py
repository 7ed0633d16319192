"""Puts plotly.js, which draws the web page's charts, into the wheel.

It comes from Plotly's own Python package, of which the build needs this one file and users need
nothing else. `pyproject.toml` pins the version.
"""

from importlib.metadata import files
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHIPPED = ("plotly.min.js", "LICENSE.txt")


class ChartLibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        found = {each.name: each.locate() for each in files("plotly") or ()}
        for name in SHIPPED:
            build_data["force_include"][str(found[name])] = f"heliostat_plotly/{name}"
