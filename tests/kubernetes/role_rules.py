"""Changes what the autoscaler's service account may do."""

import contextlib

import yaml

from tests.support.programs import ROOT
from tests.support.waiting import wait_until


@contextlib.contextmanager
def without_verb(api, namespace, account, verb, *resources):
    """The Role has the account's name, as the one that KubeRay's operator makes."""
    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/{account}"
    rules = api.request("GET", path)["rules"]
    changed = [rule for rule in rules if rule["resources"][0] in resources]

    def is_allowed():
        attributes = {"namespace": namespace, "verb": verb}
        attributes |= {"group": changed[0]["apiGroups"][0], "resource": changed[0]["resources"][0]}
        user = f"system:serviceaccount:{namespace}:{account}"
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        reply = api.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
        return reply["status"]["allowed"]

    fewer = [
        rule | {"verbs": [each for each in rule["verbs"] if each != verb or rule not in changed]}
        for rule in rules
    ]
    api.request("PATCH", path, {"rules": fewer})
    try:
        wait_until(lambda: not is_allowed(), f"the Role to lose {verb}")
        yield
    finally:
        api.request("PATCH", path, {"rules": rules})
    wait_until(is_allowed, f"the Role to have {verb} again")


def allow_the_optional_role(api, namespace, account):
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
    for each in yaml.safe_load_all((ROOT / "deploy/kuberay/optional-role.yaml").read_text()):
        if each["kind"] == "RoleBinding":
            each["subjects"] = [{"kind": "ServiceAccount", "name": account}]
        if each["kind"].startswith("Role"):
            api.ensure(f"{rbac}/{each['kind'].lower()}s", each)
