"""What runs beside the old version while a new one starts.

For a Serve config, the new version runs in the same cluster, as a second application would. For a
RayService it runs in a second RayCluster, with its own head and minimums. An incremental upgrade
starts that at `maxSurgePercent`, and `upgradeStrategy.type: None` has no second copy.
"""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from heliostat.config.fields import ConfigSection, Count
from heliostat.config.parsing.document import Document

_SIZES = "the old version at its maximum and the new one at its initial replicas, at least 1 each"


class Upgrade(NamedTuple):
    second_cluster: bool
    percent: float | None
    """The new copy's target capacity, where it does not start whole."""
    assumption: str


class _UpgradeSteps(ConfigSection):
    surge: Annotated[Count, Field(ge=1, le=100)] = Field(100, alias="maxSurgePercent")


class _Strategy(ConfigSection):
    type: Literal["NewCluster", "NewClusterWithIncrementalUpgrade", "None"] = "NewCluster"
    steps: _UpgradeSteps | None = Field(None, alias="clusterUpgradeOptions")


def upgrade_of(service: Document | None) -> Upgrade:
    """`service` is the RayService, or None for a Serve config on a cluster that stays."""
    if service is None:
        return Upgrade(False, None, f"an upgrade runs both copies in this cluster: {_SIZES}")
    strategy = service.part("spec", "upgradeStrategy").validate(_Strategy)
    if strategy.type == "None":
        return Upgrade(False, 0, "upgradeStrategy is None, so an upgrade starts no second copy")
    assumption = (
        f"an upgrade starts a second cluster with its own head: {_SIZES}. Only Kubernetes limits "
        "the two together, and the groups' maximums are taken as the nodes that it has"
    )
    if strategy.type == "NewCluster" or strategy.steps is None:
        return Upgrade(True, None, assumption)
    surge = strategy.steps.surge
    return Upgrade(True, surge, f"{assumption}. The first step, of {surge}%, is what is checked")
