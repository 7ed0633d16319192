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
    key: int | None = None
    """Of the one cluster that is meant, among those that `cluster` matches."""

    @property
    def last_uid(self) -> str:
        """The uids from `cluster` to this one match."""
        return self.cluster + "\U0010ffff" * (len(self.cluster) >= _LEAST_UID_CHARS)

    def as_sql(self) -> tuple[str, dict[str, str]]:
        """A condition on the table `clusters`, and its named parameters."""
        tests, values = ["TRUE"], {}
        if self.namespaces is not None:
            tests.append("clusters.namespace IN (SELECT value FROM json_each(:namespaces))")
            values["namespaces"] = json.dumps(sorted(self.namespaces))
        if self.cluster:
            by_uid = "clusters.uid BETWEEN :cluster AND :last_uid"
            tests.append(
                f"(clusters.name = :cluster OR clusters.owner_name = :cluster OR {by_uid})"
            )
            values |= {"cluster": self.cluster, "last_uid": self.last_uid}
        if self.key is not None:
            tests.append(f"clusters.key = {self.key}")
        return " AND ".join(tests), values
