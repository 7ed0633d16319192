"""Cloud machine types. Prices are approximate on-demand list prices (us-east-1, us-central1).

They are fixed inputs of the benchmark, not a price feed.
"""

from typing import NamedTuple


class Machine(NamedTuple):
    cpu: int
    gib: int
    price: float
    gpu: int = 0
    accelerator: str = ""


AWS = {
    "m5.large": Machine(2, 8, 0.096),
    "m5.xlarge": Machine(4, 16, 0.192),
    "m5.2xlarge": Machine(8, 32, 0.384),
    "m5.4xlarge": Machine(16, 64, 0.768),
    "m5.8xlarge": Machine(32, 128, 1.536),
    "m5.16xlarge": Machine(64, 256, 3.072),
    "m5.24xlarge": Machine(96, 384, 4.608),
    "m6a.4xlarge": Machine(16, 64, 0.6912),
    "m6a.8xlarge": Machine(32, 128, 1.3824),
    "m6a.16xlarge": Machine(64, 256, 2.7648),
    "c5.2xlarge": Machine(8, 16, 0.34),
    "c5.4xlarge": Machine(16, 32, 0.68),
    "c5.9xlarge": Machine(36, 72, 1.53),
    "c5.18xlarge": Machine(72, 144, 3.06),
    "c6a.4xlarge": Machine(16, 32, 0.612),
    "c6a.8xlarge": Machine(32, 64, 1.224),
    "c6a.16xlarge": Machine(64, 128, 2.448),
    "r5.xlarge": Machine(4, 32, 0.252),
    "r5.2xlarge": Machine(8, 64, 0.504),
    "r5.4xlarge": Machine(16, 128, 1.008),
    "r5.8xlarge": Machine(32, 256, 2.016),
    "r5.16xlarge": Machine(64, 512, 4.032),
    "r6a.4xlarge": Machine(16, 128, 0.9072),
    "r6a.8xlarge": Machine(32, 256, 1.8144),
    "x2idn.16xlarge": Machine(64, 1024, 6.669),
    "g4dn.xlarge": Machine(4, 16, 0.526, 1, "T4"),
    "g4dn.2xlarge": Machine(8, 32, 0.752, 1, "T4"),
    "g4dn.4xlarge": Machine(16, 64, 1.204, 1, "T4"),
    "g4dn.12xlarge": Machine(48, 192, 3.912, 4, "T4"),
    "g5.xlarge": Machine(4, 16, 1.006, 1, "A10G"),
    "g5.2xlarge": Machine(8, 32, 1.212, 1, "A10G"),
    "g5.4xlarge": Machine(16, 64, 1.624, 1, "A10G"),
    "g5.12xlarge": Machine(48, 192, 5.672, 4, "A10G"),
    "g5.48xlarge": Machine(192, 768, 16.288, 8, "A10G"),
    "g6.xlarge": Machine(4, 16, 0.8048, 1, "L4"),
    "g6.12xlarge": Machine(48, 192, 4.6016, 4, "L4"),
    "g6e.xlarge": Machine(4, 32, 1.861, 1, "L40S"),
    "g6e.12xlarge": Machine(48, 384, 10.4926, 4, "L40S"),
    "p4d.24xlarge": Machine(96, 1152, 21.9576, 8, "A100"),
    "p5.48xlarge": Machine(192, 2048, 55.04, 8, "H100"),
}
GCP = {
    "n2-standard-8": Machine(8, 32, 0.3885),
    "n2-standard-32": Machine(32, 128, 1.5539),
    "n2-highmem-8": Machine(8, 64, 0.5241),
    "n2-highmem-32": Machine(32, 256, 2.0962),
    "n2-highcpu-32": Machine(32, 32, 1.1471),
    "e2-standard-16": Machine(16, 64, 0.5361),
    "g2-standard-8": Machine(8, 32, 0.8536, 1, "L4"),
    "g2-standard-24": Machine(24, 96, 2.0008, 2, "L4"),
    "g2-standard-48": Machine(48, 192, 4.0017, 4, "L4"),
    "a2-highgpu-1g": Machine(12, 85, 3.6734, 1, "A100"),
    "a2-highgpu-4g": Machine(48, 340, 14.6935, 4, "A100"),
    "a2-highgpu-8g": Machine(96, 680, 29.3871, 8, "A100"),
}
