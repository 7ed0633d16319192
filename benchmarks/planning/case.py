"""A case as the referee reads it. It shares no code with the planner that it judges.

Amounts are exact integers of 1/10,000, as in the raylet.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

Json = dict[str, Any]
Selector = tuple[tuple[str, bool, frozenset[str]], ...]  # (key, wanted in values?, values)
UNIT = 10_000
OPERATORS = {"LABEL_OPERATOR_IN": True, 1: True, "LABEL_OPERATOR_NOT_IN": False, 2: False}


class Bundle(NamedTuple):
    needs: tuple[tuple[str, int], ...]
    selectors: tuple[Selector, ...]  # Alternatives: a node must satisfy one of them.
    together: str | None  # STRICT_PACK label.
    apart: str | None  # STRICT_SPREAD label.

    def accepts(self, labels: Mapping[str, str]) -> bool:
        return not self.selectors or any(
            all((labels.get(key) in values) == wanted for key, wanted, values in selector)
            for selector in self.selectors
        )


class Host(NamedTuple):
    """A live node, or a new node of some type."""

    kind: str
    free: dict[str, int]
    labels: dict[str, str]
    is_head: bool = False
    expired: bool = False  # Idle for longer than the timeout.


class NodeType(NamedTuple):
    fresh: Host
    price: float
    least: int
    most: int


@dataclass
class Case:
    max_workers: int
    types: dict[str, NodeType]
    nodes: dict[str, Host]
    requests: list[tuple[Bundle, int]]
    gangs: list[list[Bundle]]

    def workers(self) -> Counter[str]:
        return Counter(node.kind for node in self.nodes.values() if not node.is_head)


def get(message: Json, name: str, default: Any = ()) -> Any:
    """Read a proto3 JSON field, which may be spelled in camelCase or snake_case."""
    if name in message:
        return message[name]
    return message.get(re.sub("[A-Z]", lambda upper: "_" + upper[0].lower(), name), default)


def amounts(resources: Mapping[str, float]) -> dict[str, int]:
    return {name: round(float(value) * UNIT) for name, value in resources.items() if value}


def parse_bundle(message: Json) -> Bundle:
    selectors = tuple(
        tuple(
            (get(c, "labelKey"), OPERATORS[c["operator"]], frozenset(get(c, "labelValues")))
            for c in get(selector, "labelConstraints")
        )
        for selector in get(message, "labelSelectors")
    )
    rules = {
        kind: get(get(constraint, kind), "labelName")
        for constraint in get(message, "placementConstraints")
        for kind in ("affinity", "antiAffinity")
        if get(constraint, kind)
    }
    needs = tuple(sorted(amounts(get(message, "resourcesBundle", {})).items()))
    return Bundle(needs, selectors, rules.get("affinity"), rules.get("antiAffinity"))


def parse_case(config: Json, state: Json) -> Case:
    if any(get(c, "resourceRequests") for c in get(state, "clusterResourceConstraints")):
        raise ValueError("placements cannot certify cluster_resource_constraints")
    head, prices = config["head_node_type"], config["provider"]["heliostat"]["prices"]
    types = {}
    for name, spec in config["available_node_types"].items():
        fresh = Host(name, amounts(spec["resources"]), spec.get("labels", {}))
        most = spec.get("max_workers", 0 if name == head else config["max_workers"])
        price = prices[name] if most else prices.get(name, 0.0)
        types[name] = NodeType(fresh, price, spec.get("min_workers", 0), most)
    timeout_ms = config.get("idle_timeout_minutes", 5) * 60_000
    nodes = {
        get(node, "instanceId") or get(node, "nodeId"): Host(
            kind=get(node, "rayNodeTypeName"),
            free=amounts(get(node, "availableResources", {})),
            labels=get(node, "labels", {}) | get(node, "dynamicLabels", {}),
            is_head="node:__internal_head__" in get(node, "totalResources"),
            expired=int(get(node, "idleDurationMs", 0)) > timeout_ms,
        )
        for node in get(state, "nodeStates")
        if node.get("status") not in ("DEAD", 2, "DRAINING", 4)
    }
    requests = [
        (parse_bundle(entry.get("request", {})), int(entry.get("count", 0)))
        for entry in get(state, "pendingResourceRequests")
    ]
    gangs = []
    for gang in get(state, "pendingGangResourceRequests"):
        selectors = get(gang, "bundleSelectors")  # Only this copy has the label selectors.
        if selectors and get(selectors[0], "localityRequirement"):
            raise ValueError("locality_requirement is not checked yet")
        bundles = get(selectors[0], "resourceRequests") if selectors else get(gang, "requests")
        gangs.append([parse_bundle(bundle) for bundle in bundles])
    return Case(config["max_workers"], types, nodes, requests, gangs)


def load_case(folder: Path) -> Case:
    config = yaml.safe_load((folder / "cluster.yaml").read_text())
    return parse_case(config, json.loads((folder / "state.json").read_text()))
