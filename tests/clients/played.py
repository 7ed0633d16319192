"""A real `heliostat run` on the example's machines, whose nodes a client plays."""

from tests.cli.processes import server
from tests.support.programs import ROOT

EXAMPLE = ROOT / "examples" / "node"
PLUGIN_ENV = {
    "PYTHONPATH": str(EXAMPLE),
    # No Ray is started, but the plugin imports it.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def played_server(folder):
    return server(folder, "run", "--config", EXAMPLE / "cluster.yaml", env=PLUGIN_ENV)
