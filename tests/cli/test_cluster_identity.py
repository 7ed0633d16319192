"""Which launcher files mean one cluster, and so share a subfolder of the state folder."""

import pytest

from heliostat.config.diagnostics import Config
from heliostat.model.spec import ClusterSpec
from heliostat.rpc.address import Address
from heliostat_server.state_folder.identity import of_launcher_file


def folder(kind, name="train", head="10.0.0.1", **provider):
    config = Config(ClusterSpec(name, kind), launcher={"provider": provider})
    return of_launcher_file(config, Address(head, 6379)).folder_name


@pytest.mark.parametrize(
    ("kind", "change", "is_another"),
    [
        ("aws", {"name": "serve"}, True),
        ("aws", {"region": "eu-west-1"}, True),
        ("aws", {"head": "10.0.0.2"}, False),
        ("aws", {"availability_zone": "us-east-1b", "cache_stopped_nodes": False}, False),
        ("gcp", {"availability_zone": "us-west1-b"}, True),
        ("azure", {"resource_group": "other"}, True),
        ("process", {"head": "10.0.0.2"}, True),
    ],
)
def test_only_what_names_a_cluster_changes_its_subfolder(kind, change, is_another):
    assert (folder(kind, **change) != folder(kind)) == is_another


def test_any_name_gives_one_short_folder_name_of_its_own():
    names = [folder("aws", name) for name in ("../x", "..-x", "x" * 400, "x" * 401)]
    assert len(set(names)) == len(names)
    assert all("/" not in name and len(name) < 200 for name in names)


def test_subfolders_name_never_changes_since_users_have_it_on_disk():
    assert folder("aws", region="us-east-1") == "aws_train_e8936edf"
