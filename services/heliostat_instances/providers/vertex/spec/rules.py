"""What a new cluster must satisfy. Vertex AI would refuse the rest late, or build it wrongly."""

import re
import unicodedata

from heliostat.config.parsing.document import Document, did_you_mean, shown
from heliostat_instances.providers.vertex.spec import offers
from heliostat_instances.providers.vertex.spec.schema import VertexNodeType, VertexSpec

_MACHINE_TYPE = re.compile(r"[a-z][a-z0-9-]*")
_EMAIL = re.compile(r"[^@ ]+@[^@ ]+")
_SHARES = "workers with the head's machine and accelerators share its pool"
# Letters that are not capitals, their marks, and digits, in any script.
_LABEL_CATEGORIES = ("Ll", "Lo", "Lm", "M", "N")


def check_new_cluster(spec: VertexSpec, at: Document) -> None:
    if spec.cluster_name and not offers.ID.fullmatch(spec.cluster_name):
        raise at.error(f"{offers.ID_RULE}, not {shown(spec.cluster_name)}", "cluster_name")
    _check_head(spec.head_node_type, at.part("head_node_type"))
    _check_images(spec, at)
    _check_workers(spec, at)
    if spec.uses_stock_images:
        _check_versions(spec, at)
    check_network(spec, at)
    _check_access(spec, at)
    _check_mounts(spec, at.part("nfs_mounts"))
    _check_labels(spec, at.part("labels"))


def check_network(spec: VertexSpec, at: Document) -> None:
    if spec.network and not offers.NETWORK.fullmatch(spec.network):
        raise at.error(
            "must be a network's name or projects/PROJECT/global/networks/NAME, "
            f"not {shown(spec.network)}",
            "network",
        )


def _check_head(head: VertexNodeType, at: Document) -> None:
    if head.node_count != 1:
        cause = f"must be 1, not {head.node_count}; list more nodes under worker_node_types"
        raise at.error(cause, "node_count")
    if head.autoscaling_spec is not None:
        raise at.error("the head cannot autoscale; give bounds to workers", "autoscaling_spec")
    _check_machine(head, at)


def _check_workers(spec: VertexSpec, at: Document) -> None:
    if spec.head_only and spec.worker_node_types:
        raise at.error("is true, but worker_node_types lists workers; remove one", "head_only")
    if "head_only" in spec.model_fields_set and not (spec.head_only or spec.workers):
        raise at.error("is false, but worker_node_types is empty; remove one", "head_only")
    for index, workers in enumerate(spec.workers):
        here = at.part("worker_node_types", index)
        if workers.node_count < 1:
            raise here.error(
                f"must be at least 1, not {workers.node_count}; for no such workers, remove the "
                "entry, and for none at all set head_only",
                "node_count",
            )
        _check_machine(workers, here)
        _check_bounds(workers, here.part("autoscaling_spec"))
        if spec.joins_head(workers):
            _check_merge(spec, workers, here, at)


def _check_machine(nodes: VertexNodeType, at: Document) -> None:
    if not _MACHINE_TYPE.fullmatch(nodes.machine_type):
        cause = f"must be a machine type such as n1-standard-16, not {shown(nodes.machine_type)}"
        raise at.error(cause, "machine_type")
    kind, count = nodes.accelerator_type, nodes.accelerator_count
    if kind and kind not in offers.ACCELERATORS:
        word = kind.upper().replace("-", "_")
        ending = [each for each in offers.ACCELERATORS if each.endswith(f"_{word}")]
        hint = did_you_mean(ending[0] if ending else word, offers.ACCELERATORS)
        cause = f"Vertex AI has no {shown(kind)}{hint}; it has {', '.join(offers.ACCELERATORS)}"
        raise at.error(cause, "accelerator_type")
    if count < 0 or (kind and not count):
        cause = f"must be at least 1 for {kind}" if kind else "must not be negative"
        raise at.error(cause, "accelerator_count")
    if count and not kind:
        raise at.error(f"is required, since accelerator_count is {count}", "accelerator_type")
    if nodes.boot_disk_type not in offers.DISK_TYPES:
        cause = f"must be one of {', '.join(offers.DISK_TYPES)}, not {shown(nodes.boot_disk_type)}"
        raise at.error(cause, "boot_disk_type")
    if not offers.MIN_DISK_GB <= nodes.boot_disk_size_gb <= offers.MAX_DISK_GB:
        raise at.error(
            f"must be from {offers.MIN_DISK_GB} to {offers.MAX_DISK_GB}, "
            f"not {nodes.boot_disk_size_gb}",
            "boot_disk_size_gb",
        )


def _check_bounds(workers: VertexNodeType, at: Document) -> None:
    if (bounds := workers.autoscaling_spec) is None:
        return
    least, most = bounds.min_replica_count, bounds.max_replica_count
    if least < 0:
        raise at.error("must not be negative", "min_replica_count")
    if least >= most:
        raise at.error(
            f"min_replica_count ({least}) must be below max_replica_count ({most}); for a fixed "
            "size use node_count"
        )


def _check_merge(spec: VertexSpec, workers: VertexNodeType, at: Document, top: Document) -> None:
    """A pool has one size, one image and one kind of disk."""
    if workers.autoscaling_spec is not None:
        raise at.error(
            f"{_SHARES}, and it is not known whether bounds there count the head; give the head "
            "another machine type",
            "autoscaling_spec",
        )
    if spec.image_of(workers) not in ("", spec.head_image):
        source = at.part("custom_image") if workers.custom_image else top.part("custom_images")
        raise source.error(
            f"{_SHARES}, so the workers' image would be lost; give the head the same image or "
            "another machine type"
        )
    for key in ("boot_disk_type", "boot_disk_size_gb"):
        heads = getattr(spec.head_node_type, key)
        if workers.given().get(key, heads) != heads:
            raise at.error(
                f"{_SHARES}, so this must be the head's ({heads}); or give the head another "
                "machine type",
                key,
            )


def _check_images(spec: VertexSpec, at: Document) -> None:
    images = spec.custom_images
    if "custom_images" in spec.model_fields_set and not (images.head and images.worker):
        cause = "needs both head and worker; for one node type alone, set its custom_image"
        raise at.error(cause, "custom_images")


def _check_versions(spec: VertexSpec, at: Document) -> None:
    ray = spec.ray_version
    if ray not in offers.PYTHONS_BY_RAY:
        short = ".".join(ray.split(".")[:2])
        cause = (
            f"give only the major and minor version: {short}, not {shown(ray)}"
            if short in offers.PYTHONS_BY_RAY
            else f"Vertex AI has images for Ray {', '.join(offers.PYTHONS_BY_RAY)}, not "
            f"{shown(ray)}; any other version needs custom images"
        )
        raise at.error(cause, "ray_version")
    if spec.python not in (pythons := offers.PYTHONS_BY_RAY[ray]):
        rays = [each for each, its in offers.PYTHONS_BY_RAY.items() if spec.python in its]
        other_way = f"; Python {spec.python} comes with Ray {', '.join(rays)}" if rays else ""
        raise at.error(
            f"Ray {ray} comes with Python {' or '.join(pythons)}, not {shown(spec.python)}"
            f"{other_way}",
            "python_version",
        )


def _check_access(spec: VertexSpec, at: Document) -> None:
    if (psc := spec.psc_interface_config) is not None:
        if spec.network:
            cause = "cannot be used with network, which asks for VPC peering; remove one"
            raise at.error(cause, "psc_interface_config")
        if not psc.network_attachment:
            raise at.error("must not be empty", "psc_interface_config", "network_attachment")
    for index, name in enumerate(spec.reserved_ip_ranges):
        if not offers.ID.fullmatch(name):
            cause = f"must be the name of a reserved range, not {shown(name)}"
            raise at.error(cause, "reserved_ip_ranges", index)
    if spec.service_account and not _EMAIL.fullmatch(spec.service_account):
        cause = f"must be the account's email address, not {shown(spec.service_account)}"
        raise at.error(cause, "service_account")


def _check_mounts(spec: VertexSpec, at: Document) -> None:
    taken = set()
    for index, mount in enumerate(spec.nfs_mounts):
        for key in ("server", "mount_point"):
            if not getattr(mount, key):
                raise at.error("must not be empty", index, key)
        if not mount.path.startswith("/"):
            raise at.error(f"must begin with /, not {shown(mount.path)}", index, "path")
        if mount.mount_point in taken:
            raise at.error(f"{shown(mount.mount_point)} is used twice", index, "mount_point")
        taken.add(mount.mount_point)


def _check_labels(spec: VertexSpec, at: Document) -> None:
    for key, value in spec.labels.items():
        if not key:
            raise at.error("a key must not be empty")
        for part, text in (("key", key), ("value", value)):
            if len(text) > offers.MAX_LABEL_LENGTH or not all(map(_suits_a_label, text)):
                raise at.error(
                    f"a label's {part} must be up to {offers.MAX_LABEL_LENGTH} lower-case letters, "
                    f"digits, _ and -, not {shown(text)}",
                    key,
                )


def _suits_a_label(character: str) -> bool:
    return character in "_-" or unicodedata.category(character).startswith(_LABEL_CATEGORIES)
