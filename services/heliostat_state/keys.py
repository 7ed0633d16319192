"""The entries of Ray's key-value store that we touch."""

from typing import NamedTuple


class Key(NamedTuple):
    name: bytes
    namespace: bytes = b""


AUTOSCALER_V2 = Key(b"__autoscaler_v2_enabled", b"__autoscaler")
CLUSTER_METADATA = Key(b"CLUSTER_METADATA", b"cluster")
V1_STATUS = Key(b"__autoscaling_status")
AUTOSCALING_ERROR = Key(b"__autoscaling_error")
RESOURCE_REQUEST = Key(b"autoscaler_resource_request")
METRICS_ADDRESS = Key(b"AutoscalerMetricsAddress")
SESSION_DIR = Key(b"session_dir", b"session")
V2_STARTED = Key(b"extra_usage_tag_autoscaler_version", b"usage_stats")
SUBMITTED_JOBS = Key(b"_ray_internal_job_info_", b"job")
"""A prefix. Each job that was submitted through the dashboard has a key, even after its end."""
SERVE_CHECKPOINTS = Key(b"ray-serve-", b"serve")
"""A prefix. After it come the namespace of the job that started Serve, and a suffix."""
SERVE_APPLICATIONS_SUFFIX = b"-serve-application-state-checkpoint"

# `GcsStatus.code` for a key that is absent.
NOT_FOUND = 17


def submitted_job_key(submission_id: str) -> Key:
    return Key(SUBMITTED_JOBS.name + submission_id.encode(), SUBMITTED_JOBS.namespace)


def term_key(term: int) -> Key:
    return Key(b"writer-%d" % term, b"heliostat")


def usage_tag_key(name: str) -> Key:
    return Key(b"extra_usage_tag_" + name.lower().encode(), b"usage_stats")
