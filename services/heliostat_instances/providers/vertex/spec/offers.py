"""What Vertex AI lets a Ray cluster be made of, and be called."""

import re

DEFAULT_RAY = "2.47"
PYTHONS_BY_RAY = {"2.9": ("3.10",), "2.33": ("3.10",), "2.42": ("3.10", "3.11"), "2.47": ("3.11",)}
"""The stock images. Each Ray's default Python comes first."""

ACCELERATORS = (
    "NVIDIA_TESLA_K80",
    "NVIDIA_TESLA_P100",
    "NVIDIA_TESLA_V100",
    "NVIDIA_TESLA_P4",
    "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_A100",
    "NVIDIA_A100_80GB",
    "NVIDIA_L4",
    "NVIDIA_H100_80GB",
    "NVIDIA_H100_MEGA_80GB",
    "NVIDIA_H200_141GB",
    "NVIDIA_B200",
    "NVIDIA_GB200",
    "NVIDIA_RTX_PRO_6000",
    "TPU_V2",
    "TPU_V3",
    "TPU_V4_POD",
    "TPU_V5_LITEPOD",
)

DISK_TYPES = ("pd-ssd", "pd-standard", "hyperdisk-balanced")
MIN_DISK_GB, MAX_DISK_GB = 100, 64_000
MAX_LABEL_LENGTH = 64

ID = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
ID_RULE = (
    "must be up to 63 lower-case letters, digits and hyphens, begin with a letter and not end "
    "with a hyphen"
)
# Old projects of an organisation have its domain before their id.
PROJECT = re.compile(r"[0-9]{1,20}|([a-z0-9.-]{1,63}:)?[a-z]([a-z0-9-]{0,28}[a-z0-9])?")
NETWORK = re.compile(
    rf"(projects/(?P<project>{PROJECT.pattern})/global/networks/)?(?P<name>{ID.pattern})"
)
