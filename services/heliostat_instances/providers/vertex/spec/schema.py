"""The keys of a Vertex AI spec, named as in Google's `vertex_ray` module, with their defaults.

Only kinds of value are checked here. An update may repeat whatever a cluster has, even what we
would refuse to create.
"""

from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from heliostat.config.fields import ConfigSection, Integer, without_nulls
from heliostat_instances.providers.vertex.spec.offers import DEFAULT_RAY, PYTHONS_BY_RAY


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable text on one line")
    return text


def _fits_the_api(number: int) -> int:
    if abs(number) >= 2**31:
        raise ValueError(f"must be a number below {2**31}")
    return number


def _version_text(value: object) -> object:
    """YAML reads `3.10` as the number 3.1."""
    if isinstance(value, float):
        return "3.10" if value == 3.1 else str(value)
    return value


Text = Annotated[str, Field(strict=True), AfterValidator(_one_line)]
Int32 = Annotated[Integer, AfterValidator(_fits_the_api)]
Version = Annotated[Text, BeforeValidator(_version_text)]


class Shape(NamedTuple):
    """Workers that have the head's shape share its pool."""

    machine_type: str
    accelerator_type: str
    accelerator_count: int

    def __str__(self) -> str:
        if not (self.accelerator_type or self.accelerator_count):
            return self.machine_type
        return f"{self.machine_type} with {self.accelerator_count} {self.accelerator_type}".strip()


class VertexSection(ConfigSection):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def given(self) -> dict[str, Any]:
        """What was set, as JSON data."""
        return self.model_dump(exclude_unset=True)


class Bounds(VertexSection):
    min_replica_count: Int32 = 1
    max_replica_count: Int32 = 2


class VertexNodeType(VertexSection):
    machine_type: Text = "n1-standard-16"
    node_count: Int32 = 1
    accelerator_type: Text = ""
    accelerator_count: Int32 = 0
    boot_disk_type: Text = "pd-ssd"
    boot_disk_size_gb: Int32 = 100
    custom_image: Text = ""
    autoscaling_spec: Bounds | None = None
    pool_id: Text = ""

    @property
    def shape(self) -> Shape:
        return Shape(self.machine_type, self.accelerator_type, self.accelerator_count)


class Images(VertexSection):
    head: Text = ""
    worker: Text = ""


class PscInterface(VertexSection):
    network_attachment: Text


class NfsMount(VertexSection):
    server: Text
    path: Text
    mount_point: Text


class VertexSpec(VertexSection):
    cluster_name: Text = ""
    head_node_type: VertexNodeType = VertexNodeType()
    worker_node_types: list[VertexNodeType] = Field(default_factory=list)
    head_only: bool = False
    ray_version: Version = DEFAULT_RAY
    python_version: Version = ""
    custom_images: Images = Images()
    network: Text = ""
    reserved_ip_ranges: list[Text] = Field(default_factory=list)
    psc_interface_config: PscInterface | None = None
    service_account: Text = ""
    nfs_mounts: list[NfsMount] = Field(default_factory=list)
    labels: Annotated[dict[Text, Text], BeforeValidator(without_nulls)] = Field(
        default_factory=dict
    )
    enable_metrics_collection: bool = True
    enable_logging: bool = True

    @property
    def name(self) -> str:
        return self.cluster_name

    def as_api(self) -> dict[str, Any]:
        """The API's `VertexCluster` as JSON data, with only what was set."""
        data = self.model_dump(
            exclude_unset=True, exclude={"cluster_name", "cluster_resource_name"}
        )
        # A message cannot tell an empty list from none.
        if data.get("worker_node_types") == []:
            del data["worker_node_types"]
            data.setdefault("head_only", True)
        return data

    @property
    def workers(self) -> list[VertexNodeType]:
        """Those of a new cluster. If the spec is silent, that is one default worker."""
        if self.head_only or "worker_node_types" in self.model_fields_set:
            return self.worker_node_types
        return [VertexNodeType()]

    @property
    def python(self) -> str:
        return self.python_version or PYTHONS_BY_RAY[self.ray_version][0]

    @property
    def head_image(self) -> str:
        """This and `image_of` are empty if no custom image is named."""
        return self.head_node_type.custom_image or self.custom_images.head

    def image_of(self, workers: VertexNodeType) -> str:
        return workers.custom_image or self.custom_images.worker

    def joins_head(self, workers: VertexNodeType) -> bool:
        return workers.shape == self.head_node_type.shape

    @property
    def uses_stock_images(self) -> bool:
        apart = (each for each in self.workers if not self.joins_head(each))
        return not (self.head_image and all(map(self.image_of, apart)))


class VertexChanges(VertexSpec):
    """Its defaults mean nothing: what is not set stays as it is."""

    cluster_resource_name: Text = ""

    @property
    def name(self) -> str:
        return self.cluster_resource_name or self.cluster_name
