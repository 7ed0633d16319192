"""Which clusters a query is about."""

import json
from dataclasses import dataclass

_LEAST_UID_CHARS = 8


@dataclass(frozen=True, slots=True)
class Selection:
    namespaces: frozenset[str] | None = None
    """None means all of them."""
    cluster: str = ""
    """A cluster's name, its owner's name or the start of its uid. Empty means any."""

    def as_sql(self) -> tuple[str, dict[str, str]]:
        """A condition on the table `clusters`, and its named parameters."""
        tests, values = ["TRUE"], {}
        if self.namespaces is not None:
            tests.append("clusters.namespace IN (SELECT value FROM json_each(:namespaces))")
            values["namespaces"] = json.dumps(sorted(self.namespaces))
        if self.cluster:
            by_uid = "clusters.uid = :cluster"
            if len(self.cluster) >= _LEAST_UID_CHARS:
                by_uid = "clusters.uid BETWEEN :cluster AND :cluster || char(0x10ffff)"
            tests.append(
                f"(clusters.name = :cluster OR clusters.owner_name = :cluster OR {by_uid})"
            )
            values["cluster"] = self.cluster
        return " AND ".join(tests), values
