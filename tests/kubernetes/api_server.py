"""A real etcd and kube-apiserver on loopback, with the RayCluster CRD and no controllers.

The KubeRay benchmark uses it too, which is why it has types.
"""

import base64
import contextlib
import secrets
import ssl
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import httpx2
import trustme
import yaml

CRD = Path(__file__).parents[3] / "shared/fixtures/kuberay/crd/ray.io_rayclusters.yaml"
HOST = "127.0.0.1"
SERVICE_RANGE = "10.0.0.0/24"
TIMEOUT_S = 120
JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
DEFAULT_ROLE = (
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
    {"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]},
    {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
)
"""All that KubeRay's operator grants to the autoscaler."""


def core_path(namespace: str, *parts: str) -> str:
    return "/".join(["/api/v1/namespaces", namespace, *parts])


def cluster_path(namespace: str, *parts: str) -> str:
    return "/".join(["/apis/ray.io/v1/namespaces", namespace, "rayclusters", *parts])


def _add_idle_termination(crd: dict[str, Any]) -> None:
    """Ray 2.61 uses these fields. KubeRay 1.7 lacks them, so its API server would drop them."""
    options = {"timeoutSeconds": {"type": "integer"}, "policy": {"type": "string"}}
    for version in crd["spec"]["versions"]:
        fields = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
        fields.setdefault("idleSuspend", {"type": "boolean"})
        fields.setdefault("idleTerminationOptions", {"type": "object", "properties": options})


class ApiError(Exception):
    def __init__(self, reply: httpx2.Response) -> None:
        self.code = reply.status_code
        try:
            self.message = str(reply.json()["message"])
        except (ValueError, KeyError):
            self.message = reply.text
        super().__init__(f"{reply.request.method} {reply.url.path}: {self.code} {self.message}")


class ApiServer:
    def __init__(
        self,
        folder: Path,
        *,
        etcd: str,
        kube_apiserver: str,
        crd: Path,
        ports: Sequence[int],
        flags: Sequence[str] = (),
        host: str = HOST,
        controllers: bool = False,
    ) -> None:
        """`ports` are three free ones. `flags` are added to the API server's.

        With `controllers`, pods get their service account's token, and so need that account.
        """
        self.host, self.port = host, ports[0]
        self.url = f"https://{host}:{self.port}"
        if not controllers:
            flags = [*flags, "--disable-admission-plugins=ServiceAccount"]
        self._etcd_url, self._peer_url = (f"http://{HOST}:{port}" for port in ports[1:])
        self.ca_file = folder / "ca.crt"
        self.admin_token = secrets.token_hex(16)
        self._folder, self._crd, self._flags = folder, crd, flags
        self._programs = {"etcd": etcd, "kube-apiserver": kube_apiserver}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._write_credentials()
        trust = ssl.create_default_context(cafile=self.ca_file)
        self._http = httpx2.Client(verify=trust, trust_env=False, timeout=60)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.__exit__)
            self._spawn(
                "etcd",
                f"--data-dir={self._folder / 'etcd'}",
                f"--listen-client-urls={self._etcd_url}",
                f"--advertise-client-urls={self._etcd_url}",
                f"--listen-peer-urls={self._peer_url}",
                f"--initial-advertise-peer-urls={self._peer_url}",
                f"--initial-cluster=default={self._peer_url}",
            )
            self._start_api_server()
            crd = yaml.load(self._crd.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            _add_idle_termination(crd)
            self.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
            self._await_status(cluster_path("default"))
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._processes):
            self._kill(name)
        self._http.close()

    def stop(self) -> None:
        """Kill the API server, which breaks every watch. etcd goes on."""
        self._kill("kube-apiserver")

    def start(self) -> None:
        """Start it again, on the same port. Does nothing if it is running."""
        if "kube-apiserver" not in self._processes:
            self._start_api_server()
            self._await_status(cluster_path("default"))

    def compact(self) -> None:
        """Expire every version handed out so far. Watches that are open are not broken."""
        # A watch from version N needs only what follows N, so the store has to move on first.
        for _ in range(2):
            reply = self._ask_etcd("put", key=base64.b64encode(b"/compacted").decode())
        self._ask_etcd("compaction", revision=reply["header"]["revision"], physical=True)

    def request(
        self,
        method: str,
        path: str,
        json: object = None,
        content_type: str | None = None,
        *,
        token: str | None = None,
    ) -> Any:
        """The reply's JSON, or its text. Raises `ApiError` on a refusal.

        The caller is the admin unless a token is given. A patch is by default a JSON patch if it
        is a list, and a merge patch otherwise.
        """
        if content_type is None and method == "PATCH":
            content_type = JSON_PATCH if isinstance(json, list) else MERGE_PATCH
        headers = {
            "Authorization": f"Bearer {token or self.admin_token}",
            "Content-Type": content_type or "application/json",
        }
        reply = self._http.request(method, self.url + path, json=json, headers=headers)
        if reply.is_error:
            raise ApiError(reply)
        return reply.json() if "json" in reply.headers.get("Content-Type", "") else reply.text

    def ensure(self, path: str, manifest: dict[str, Any]) -> None:
        """Create an object unless it exists."""
        try:
            self.request("POST", path, manifest)
        except ApiError as error:
            if error.code != 409:
                raise

    def new_namespace(self) -> str:
        name = f"test-{secrets.token_hex(4)}"
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def kubeconfig(self, token: str | None = None) -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token or self.admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(document))
        return path

    def in_cluster_env(self, folder: Path, namespace: str, token: str) -> dict[str, str]:
        """Fill `folder` as a kubelet does, and return the variables that lead a pod to it."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "token").write_text(token)
        (folder / "namespace").write_text(namespace)
        (folder / "ca.crt").write_bytes(self.ca_file.read_bytes())
        return {
            "KUBERNETES_SERVICE_HOST": self.host,
            "KUBERNETES_SERVICE_PORT": str(self.port),
            "HELIOSTAT_SERVICE_ACCOUNT_DIR": str(folder),
        }

    def default_role_account(self, namespace: str, cluster: str, account: str = "") -> str:
        """Gives the default Role to `account`, or to one named `cluster`, and returns its token."""
        account = account or cluster
        named = {"metadata": {"name": cluster}}
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
        binding = {
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": cluster},
        }
        self.ensure(core_path(namespace, "serviceaccounts"), {"metadata": {"name": account}})
        self.ensure(f"{rbac}/roles", {**named, "rules": DEFAULT_ROLE})
        self.ensure(f"{rbac}/rolebindings", {**named, **binding})
        token = self.token(namespace, account)
        self._await_status(core_path(namespace, "pods?limit=1"), token)
        return token

    def token(self, namespace: str, account: str) -> str:
        path = core_path(namespace, "serviceaccounts", account, "token")
        return str(self.request("POST", path, {"spec": {}})["status"]["token"])

    def _write_credentials(self) -> None:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        serving = authority.issue_cert(self.host, "kubernetes.default", "kubernetes.default.svc")
        serving.cert_chain_pems[0].write_to_path(self._folder / "serving.crt")
        serving.private_key_pem.write_to_path(self._folder / "serving.key")
        trustme.CA().private_key_pem.write_to_path(self._folder / "accounts.key")
        (self._folder / "tokens.csv").write_text(f"{self.admin_token},admin,1,system:masters\n")

    def _start_api_server(self) -> None:
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            "--tls-cert-file=serving.crt",
            "--tls-private-key-file=serving.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--endpoint-reconciler-type=none",
            # For the hub's chart. Both are the default from Kubernetes 1.36.
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            # The cache needs progress reports that etcd 3.4 lacks, and would hide a compaction.
            "--watch-cache=false",
            *self._flags,
        )
        self._await_status("/readyz")

    def _spawn(self, name: str, *arguments: str) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [self._programs[name], *arguments],
                # No proxy, kubeconfig or ETCD_ setting of the machine's applies.
                env={"HOME": str(self._folder)},
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def _ask_etcd(self, call: str, **request: object) -> Any:
        reply = self._http.post(f"{self._etcd_url}/v3/kv/{call}", json=request)
        return reply.raise_for_status().json()

    def _await_status(self, path: str, token: str | None = None) -> None:
        headers = {"Authorization": f"Bearer {token or self.admin_token}"}
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    log = (self._folder / f"{name}.log").read_text()
                    raise RuntimeError(f"{name} has ended:\n{log[-2000:]}")
            with contextlib.suppress(httpx2.TransportError):
                if self._http.get(self.url + path, headers=headers).status_code == 200:
                    return
            time.sleep(0.05)
        raise TimeoutError(f"{path} did not answer 200 within {TIMEOUT_S} s")
