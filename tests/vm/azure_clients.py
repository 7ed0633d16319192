"""Azure's management clients, faked for Ray's real plugin. Errors and polling are azure-core's."""

import json
import sys
import threading
from types import SimpleNamespace as Record
from unittest.mock import MagicMock

from azure.core.exceptions import HttpResponseError
from azure.core.polling import LROPoller, NoPolling

_PACKAGE = "ray.autoscaler._private._azure"
_FAKED = (
    *("common", "common.credentials", "identity", "mgmt", "mgmt.compute", "mgmt.network"),
    *("mgmt.resource", "mgmt.resource.resources", "mgmt.resource.resources.models"),
    *("mgmt.resource.deployments", "mgmt.resource.deployments.models"),
)


def deployment_error(code, message):
    """A VM's error comes nested in those of its deployment, as Resource Manager sends it."""
    cause = {"code": code, "message": message}
    resource = {
        "code": "ResourceDeploymentFailure",
        "message": "The resource write operation failed to complete successfully, because it "
        "reached terminal provisioning state 'Failed'.",
        "details": [cause],
    }
    deployment = {
        "code": "DeploymentFailed",
        "message": "At least one resource deployment operation failed. Please list deployment "
        "operations for details. Please see https://aka.ms/arm-deployment-operations for usage "
        "details.",
        "details": [
            {"code": "Conflict", "message": json.dumps({"status": "Failed", "error": resource})}
        ],
    }
    response = MagicMock(status_code=400, reason="Bad Request")
    response.text.return_value = json.dumps({"error": deployment})
    return HttpResponseError(response=response)


class _Operation(NoPolling):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def run(self):
        self._work()

    def finished(self):
        return False


def _begin(work):
    return LROPoller(None, None, lambda _: None, _Operation(work))


class Azure:
    name = "azure"
    section = {  # noqa: RUF012
        "type": "azure",
        **dict.fromkeys(("location", "resource_group", "subscription_id", "unique_id"), "test"),
        **dict.fromkeys(("msi", "nsg", "subnet"), "test"),
        "use_internal_ips": True,
    }

    def __init__(self, monkeypatch):
        self.vms, self.started, self.deployed, self.listings = {}, [], [], 0
        self.refusal = None
        self.finishes = threading.Semaphore(10**6)
        """Each start of a VM, and each deployment, takes one."""
        self.add({"ray-node-type": "head", "ray-user-node-type": "head"})
        for name in _FAKED:
            monkeypatch.setitem(sys.modules, f"azure.{name}", MagicMock())
        self.module = __import__(f"{_PACKAGE}.node_provider", fromlist=["*"])
        clients = Record(
            virtual_machines=Record(
                list=self._list,
                instance_view=self._view,
                begin_start=self._start,
                begin_update=self._update,
            ),
            resource_skus=Record(list=list),
            network_interfaces=Record(get=self._interface),
            deployments=Record(begin_create_or_update=self._deploy),
        )
        for kind in ("Compute", "Network", "Resource"):
            monkeypatch.setattr(self.module, f"{kind}ManagementClient", lambda *_: clients)
        monkeypatch.setattr(self.module, "get_deployments_client", lambda *_: clients, False)
        # The real one asks metadata addresses.
        monkeypatch.setattr(self.module, "get_cloud_from_metadata_requests", lambda: "azure", False)

    def entry(self, name):
        parameters = {"vmSize": "Standard_D2s_v3"}
        return {"resources": {"CPU": 2}, "node_config": {"azure_arm_parameters": parameters}}

    def add(self, tags, power="running"):
        name = f"vm-{len(self.vms)}"
        interfaces = Record(network_interfaces=[Record(id=name)])
        tags = tags | {"ray-cluster-name": self.name}
        self.vms[name] = Record(name=name, tags=tags, power=power, network_profile=interfaces)

    def release(self):
        self.finishes.release(10**6)

    def _list(self, resource_group_name):
        self.listings += 1
        return [Record(**vars(vm) | {"tags": dict(vm.tags)}) for vm in list(self.vms.values())]

    def _view(self, resource_group_name, vm_name):
        statuses = [{"code": f"PowerState/{self.vms[vm_name].power}"}]
        return Record(as_dict=lambda: {"statuses": statuses})

    def _interface(self, resource_group_name, network_interface_name):
        ip = f"127.1.0.{network_interface_name.removeprefix('vm-')}"
        return Record(ip_configurations=[Record(private_ip_address=ip)])

    def _update(self, resource_group_name, vm_name, parameters):
        self.vms[vm_name].tags = dict(parameters["tags"])

    def _start(self, resource_group_name, vm_name):
        def start():
            self.finishes.acquire()
            self.vms[vm_name].power = "running"

        self.started.append(vm_name)
        return _begin(start)

    def _deploy(self, resource_group_name, deployment_name, parameters):
        given = {key: each["value"] for key, each in parameters["properties"]["parameters"].items()}

        def deploy():
            self.finishes.acquire()
            if self.refusal:
                raise self.refusal
            for _ in range(given["vmCount"]):
                self.add(given["vmTags"])

        self.deployed.append(given["vmCount"])
        return _begin(deploy)
