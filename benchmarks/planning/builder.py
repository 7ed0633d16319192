"""Writes a case: `cluster.yaml`, a launcher file, and `state.json`, a state in proto3 JSON."""

import base64
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarks.planning.machines import AWS, GCP

Json = dict[str, Any]
GIB = 2**30
HEAP_SHARE = 0.7  # Ray keeps the other 30% of RAM for the object store.
ACCELERATOR = "ray.io/accelerator-type"
MARKET = "ray.io/market-type"
ZONE = "ray.io/availability-zone"


def shape(cpu: float = 0, gib: float = 0, gpu: float = 0, on: str = "") -> dict[str, float]:
    """A resource bundle; ``on`` is Ray's ``accelerator_type=`` option."""
    amounts = {"CPU": cpu, "memory": int(gib * GIB), "GPU": gpu}
    amounts[f"accelerator_type:{on}"] = 0.001 if on else 0
    return {name: amount for name, amount in amounts.items() if amount}


def where(key: str, *values: str, negate: bool = False) -> Json:
    operator = "LABEL_OPERATOR_NOT_IN" if negate else "LABEL_OPERATOR_IN"
    return {"labelKey": key, "operator": operator, "labelValues": list(values)}


def request(bundle: dict[str, float], constraints: Sequence[Json] = ()) -> Json:
    selectors = {"labelSelectors": [{"labelConstraints": list(constraints)}]}
    return {"resourcesBundle": bundle, **(selectors if constraints else {})}


class Builder:
    """Collects one case. It starts with a head node that takes no work."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.cloud = "aws"
        self.max_workers = 100_000
        head = {"resources": {"CPU": 0}, "min_workers": 0, "max_workers": 0}
        self.types: Json = {"head": {**head, "labels": {}, "node_config": {}}}
        self.prices = {"head": 0.384}
        self.nodes: list[Json] = []
        self.requests: list[Json] = []
        self.gangs: list[Json] = []
        self.node("head")

    def about(self, n: int) -> int:
        return max(1, round(n * self.rng.uniform(0.8, 1.2)))

    def offer(self, names: str, limit: int = 50_000, zone: str = "", spot: bool = False) -> None:
        for name in names.split():
            self.cloud = "aws" if name in AWS else "gcp"
            machine = (AWS | GCP)[name]
            resources = shape(machine.cpu, machine.gib * HEAP_SHARE, machine.gpu)
            labels = {MARKET: "spot" if spot else "on-demand"} | ({ZONE: zone} if zone else {})
            if machine.gpu:
                resources[f"accelerator_type:{machine.accelerator}"] = 1
                labels[ACCELERATOR] = machine.accelerator
            key = "-".join(filter(None, [name, zone, "spot" if spot else ""]))
            self.types[key] = {
                "resources": resources,
                "labels": labels,
                "min_workers": 0,
                "max_workers": limit,
                "node_config": {"InstanceType" if name in AWS else "machineType": name},
            }
            self.prices[key] = round(machine.price * (0.4 if spot else 1), 4)

    def node(self, kind: str, running: Sequence[dict[str, float]] = (), idle_s: int = 0) -> None:
        """Add a live node that runs those of ``running`` that fit, in order."""
        n = len(self.nodes)
        node_id, ip = self.rng.randbytes(28), f"10.0.{n // 250}.{n % 250 + 1}"
        total = {k: v for k, v in self.types[kind]["resources"].items() if v}
        total[f"node:{ip}"] = 1
        total["object_store_memory"] = int(total.get("memory", 20 * GIB) * 3 / 7)
        if kind == "head":
            total["node:__internal_head__"] = 1
        free = dict(total)
        for bundle in running:
            if all(free.get(k, 0) >= v for k, v in bundle.items()):
                free.update({k: round(free[k] - v, 4) for k, v in bundle.items()})
        self.nodes.append({
            "nodeId": base64.b64encode(node_id).decode(),
            "instanceId": f"i-{n:017x}",
            "rayNodeTypeName": kind,
            "nodeIpAddress": ip,
            "status": "IDLE" if idle_s else "RUNNING",
            "idleDurationMs": str(idle_s * 1000),
            "totalResources": total,
            "availableResources": {k: v for k, v in free.items() if v},
            "labels": {**self.types[kind]["labels"], "ray.io/node-id": node_id.hex()},
        })  # fmt: skip

    def tasks(self, count: int, bundle: dict[str, float], *constraints: Json) -> None:
        # Unlike a gang's bundles, a plain request has a selector even when it is empty.
        entry: Json = {"labelSelectors": [{}], **request(bundle, constraints)}
        self.requests.append({"request": entry, "count": str(count)})

    def gang(self, strategy: str, bundles: list[dict[str, float]], *constraints: Json) -> None:
        """Add a placement group as the GCS reports it.

        Every bundle is listed twice, in ``requests`` and in ``bundleSelectors[0]``.
        Both copies carry the placement constraint; only the second has label selectors.
        """
        group = self.rng.randbytes(14).hex() + "01000000"
        kind = {"STRICT_PACK": "affinity", "STRICT_SPREAD": "antiAffinity"}.get(strategy)
        rule = {"placementConstraints": [{kind: {"labelName": f"_PG_{group}"}}]} if kind else {}
        selected = [request(bundle, constraints) | rule for bundle in bundles]
        self.gangs.append({
            "requests": [request(bundle) | rule for bundle in bundles],
            "details": f"{group}:{strategy}|PENDING",
            "bundleSelectors": [{"resourceRequests": selected}],
        })  # fmt: skip

    def write(self, folder: Path) -> None:
        for node_type in self.types.values():
            node_type["max_workers"] = min(node_type["max_workers"], self.max_workers)
        region = "us-east-1" if self.cloud == "aws" else "us-central1"
        config = {
            "cluster_name": folder.name.replace("_", "-"),
            "provider": {
                "type": self.cloud,
                "region": region,
                "heliostat": {"prices": self.prices},
            },
            "max_workers": self.max_workers,
            "upscaling_speed": 99_999,  # Never binds: the cases judge the whole plan.
            "idle_timeout_minutes": 5,
            "head_node_type": "head",
            "available_node_types": self.types,
        }
        state = {
            "clusterResourceStateVersion": "1",
            "nodeStates": self.nodes,
            "pendingResourceRequests": self.requests,
            "pendingGangResourceRequests": self.gangs,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "cluster.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (folder / "state.json").write_text(json.dumps(state, separators=(",", ":")) + "\n")
