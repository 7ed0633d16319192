"""Our copies of Ray's protocol, held against the descriptors of the installed Ray."""

import subprocess
import sys
from importlib import resources

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from ray.core.generated import autoscaler_pb2 as ray_autoscaler
from ray.core.generated import gcs_service_pb2 as ray_gcs

from heliostat.api.ray.v1 import autoscaler_pb2, gcs_pb2

OUR_FILES = (autoscaler_pb2.DESCRIPTOR, gcs_pb2.DESCRIPTOR)
MESSAGES = [each for file in OUR_FILES for each in file.message_types_by_name.values()]
for outer in MESSAGES:  # It grows meanwhile, so that every depth is reached.
    MESSAGES += [each for each in outer.nested_types if not each.GetOptions().map_entry]
ENUMS = [x for each in (*OUR_FILES, *MESSAGES) for x in each.enum_types_by_name.values()]
COMPILED = resources.files("heliostat.api").joinpath("descriptors.binpb").read_bytes()
METHODS = {
    f"{file.package}.{service.name}.{method.name}": method
    for file in descriptor_pb2.FileDescriptorSet.FromString(COMPILED).file
    if file.package.startswith("ray.")
    for service in file.service
    for method in service.method
}
POOL = descriptor_pool.Default()
# Of these messages we declare only the fields that we use.
PARTIAL = {
    "ActorTableData",
    "Address",
    "Filters",
    "GcsNodeInfo",
    "GetAllActorInfoRequest",
    "GetAllJobInfoRequest",
    "GetAllNodeInfoReply",
    "GetAllNodeInfoRequest",
    "GetAllWorkerInfoReply",
    "GetNamedActorInfoReply",
    "GetTaskEventsReply",
    "JobConfig",
    "JobTableData",
    "NodeAffinitySchedulingStrategy",
    "PlacementGroupSpec",
    "SchedulingStrategy",
    "TaskEvents",
    "TaskInfoEntry",
    "TaskSpec",
    "TaskStateUpdate",
    "RayErrorInfo",
    "WorkerTableData",
}
# Fields that we send for an older Ray's sake. The installed one must not have reused their numbers.
RETIRED = {"PlacementGroupSpec": {10}}
# Ray's names for what we had to declare elsewhere.
MOVED = {"TaskStateUpdate.TaskStatus": "TaskStatus", "RayErrorInfo.ErrorType": "ErrorType"}


def rays(find, ours):
    name = ours.full_name.removeprefix(f"{ours.file.package}.")
    for package in (ray_autoscaler.DESCRIPTOR.package, ray_gcs.DESCRIPTOR.package):
        try:
            return find(f"{package}.{MOVED.get(name, name)}")
        except KeyError:
            continue
    pytest.fail(f"Ray has no {name}")


def last_part(name):
    return name.rpartition(".")[2]


def fields(message):
    """Each field's name, type, label and presence, by number. A map is its key and value."""
    proto = descriptor_pb2.DescriptorProto()
    message.CopyToProto(proto)
    described = {}
    for field in proto.field:
        inner = message.fields_by_number[field.number].message_type
        is_map = inner is not None and inner.GetOptions().map_entry
        kind = fields(inner) if is_map else last_part(field.type_name)
        has_presence = message.fields_by_number[field.number].has_presence
        described[field.number] = (field.name, field.type, kind, field.label, has_presence)
    return described


@pytest.mark.parametrize("ours", MESSAGES, ids=lambda message: message.name)
def test_message_has_the_fields_of_rays(ours):
    theirs = fields(rays(POOL.FindMessageTypeByName, ours))
    for number in RETIRED.get(ours.name, ()):
        theirs.setdefault(number, fields(ours)[number])
    if ours.name in PARTIAL:
        theirs = {number: theirs.get(number) for number in ours.fields_by_number}
    assert fields(ours) == theirs


@pytest.mark.parametrize("ours", ENUMS, ids=lambda enum: enum.name)
def test_enum_has_exactly_the_values_of_rays(ours):
    theirs = rays(POOL.FindEnumTypeByName, ours)
    assert {v.name: v.number for v in ours.values} == {v.name: v.number for v in theirs.values}


@pytest.mark.parametrize("path", METHODS)
def test_method_has_the_path_and_the_messages_of_rays(path):
    ours, theirs = METHODS[path], POOL.FindMethodByName(path)
    assert last_part(ours.input_type) == theirs.input_type.name
    assert last_part(ours.output_type) == theirs.output_type.name
    assert ours.client_streaming == theirs.client_streaming
    assert ours.server_streaming == theirs.server_streaming


def test_every_method_of_rays_autoscaler_service_is_declared():
    service = ray_autoscaler.DESCRIPTOR.services_by_name["AutoscalerStateService"]
    assert {method.full_name for method in service.methods} <= set(METHODS)


@pytest.mark.parametrize("step", [1, -1], ids=["ours first", "Ray first"])
def test_both_load_in_one_process(step):
    imports = [
        "import heliostat_state.service, heliostat.api.ray.v1.autoscaler_pb2 as ours",
        "import ray.core.generated.gcs_service_pb2, ray.core.generated.autoscaler_pb2 as rays",
    ]
    check = "print(rays.NodeState.FromString(ours.NodeState(status=3).SerializeToString()))"
    program = "\n".join([*imports[::step], check])
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "status: IDLE", done.stderr
