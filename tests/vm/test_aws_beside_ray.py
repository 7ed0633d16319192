"""Ray's own code and ours accept each other's machines."""

import subprocess
import tempfile

import pytest
import yaml
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.autoscaler.v2.instance_manager.node_provider import NodeProviderAdapter
from ray.core.generated.instance_manager_pb2 import NodeKind

from tests.providers.contract import Harness, populate, settled, targets, workers
from tests.vm.site import connect, write_config


@pytest.fixture
def config(ec2, tmp_path):
    """As `ray up` leaves it, so that Ray has no role, key or group to make."""
    (key := tmp_path / "key.pem").write_text("not a key")
    group = ec2.client.describe_security_groups(GroupNames=["default"])["SecurityGroups"][0]
    path = write_config(ec2, tmp_path, small={}, large={})
    document = yaml.safe_load(path.read_text())
    document["auth"]["ssh_private_key"] = str(key)
    types = document["available_node_types"]
    for entry in types.values():
        entry["node_config"] |= {"KeyName": "key", "SecurityGroupIds": [group["GroupId"]]}
    types["head"]["node_config"]["IamInstanceProfile"] = {"Name": "head"}
    path.write_text(yaml.safe_dump(document))
    return path


@pytest.fixture
async def provider(config, state_peer):
    opened = connect(config, state_peer)
    yield opened
    await opened.close()


@pytest.fixture
def rays(ec2, config):
    reader = FileConfigReader(str(config), skip_content_hash=True)
    return NodeProviderAdapter(AWSNodeProvider(ec2.section, ec2.name), reader)


async def test_rays_autoscaler_lists_our_machines_with_their_types(provider, rays):
    seen = await populate(Harness, provider, small=2, large=1)
    listed = rays.get_non_terminated().values()
    found = {m.cloud_instance_id: m.node_type for m in listed if m.node_kind == NodeKind.WORKER}
    assert found == {each.id: each.node_type for each in seen.instances if not each.is_head}


async def test_rays_machine_is_adopted_and_is_tagged_as_ours_are(provider, rays):
    rays.launch({"small": 1}, "a-request")
    (theirs,) = workers(await settled(provider, small=1))
    seen = await populate(Harness, provider, small=2)
    (ours,) = workers(seen) - {theirs}
    assert targets(seen) == {"small": 2}
    assert not any(each.outdated for each in seen.instances)
    rays.get_non_terminated()
    own_id = {"ray-launch-request": "a-request"}
    assert rays.v1_provider.node_tags(ours) | own_id == rays.v1_provider.node_tags(theirs)


async def test_ray_down_removes_our_workers(provider, ec2, config, tmp_path, monkeypatch):
    await populate(Harness, provider, small=2, large=1)
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise AssertionError("no command may be run")

    monkeypatch.setattr(commands, "exec_cluster", refuse)
    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(commands, "POLL_INTERVAL", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    commands.teardown_cluster(
        str(config), yes=True, workers_only=True, override_cluster_name=None, keep_min_workers=False
    )
    assert [kind for kind, _ in ec2.running().values()] == ["head"]
    assert not attempts
