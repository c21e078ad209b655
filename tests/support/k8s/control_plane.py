"""A real Kubernetes control plane on loopback, and real Helm against it."""

import json
import os
import secrets
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import yaml

from support.fleet import eventually, free_port
from support.programs import program

CHART = Path(__file__).resolve().parents[3] / "charts" / "batonkv"
PATIENCE_S = 240
_GROUPS = {
    "deployments": "apis/apps/v1",
    "statefulsets": "apis/apps/v1",
    "leaderworkersets": "apis/leaderworkerset.x-k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "ingresses": "apis/networking.k8s.io/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}
_CONTROLLERS = (
    "deployment,replicaset,statefulset,disruption,"
    "serviceaccount,garbagecollector,persistentvolume-binder"
)


@contextmanager
def daemon(log, *command):
    with open(log, "w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def helm(*arguments, values=None, kubeconfig=os.devnull, check=True):
    given = ["--values", "-"] if values else []
    with tempfile.TemporaryDirectory() as home:  # none of the user's clusters or plugins
        result = subprocess.run(
            [program("helm"), *map(str, arguments), *given],
            input=json.dumps(values or {}),
            env={"KUBECONFIG": str(kubeconfig), "HOME": home},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def render(values, *flags, release="llm", namespace="serving"):
    """The chart's objects, by kind and name."""
    text = helm("template", release, CHART, "-n", namespace, *flags, values=values).stdout
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


class Api:
    """The API server's objects in one namespace, or those in none."""

    def __init__(self, http, namespace=None):
        self.http, self.namespace = http, namespace

    def path(self, resource):
        group = _GROUPS.get(resource.split("/")[0], "api/v1")
        return f"/{group}/{f'namespaces/{self.namespace}/' if self.namespace else ''}{resource}"

    def call(self, method, resource, body=None, **params):
        headers = {"content-type": "application/merge-patch+json"} if method == "PATCH" else {}
        path = self.path(resource)
        reply = self.http.request(method, path, json=body, params=params, headers=headers)
        assert reply.is_success, reply.text
        return reply.json()

    def get(self, resource):
        return self.call("GET", resource)

    def list(self, resource, **params):
        return self.call("GET", resource, **params)["items"]

    def create(self, resource, name, **fields):
        metadata = {"name": name, **fields.pop("metadata", {})}
        return self.call("POST", resource, {"metadata": metadata, **fields})

    def patch(self, resource, **fields):
        return self.call("PATCH", resource, fields)

    def token(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {})["status"]["token"]


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port, self._etcd = folder, free_port(), f"http://127.0.0.1:{free_port()}"
        self.url, self.certificate = f"https://127.0.0.1:{self.port}", folder / "apiserver.crt"
        self._token = secrets.token_hex(16)
        self.kubeconfig = self.write_kubeconfig(folder / "admin", self._token)

    def start(self):
        folder, peers = self.folder, f"http://127.0.0.1:{free_port()}"
        key = folder / "apiserver.key"  # the server makes it, and signs tokens with it too
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._run(
            program("etcd"),
            *(f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={self._etcd}", f"--advertise-client-urls={self._etcd}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=default={peers}",
        )
        programs = Path(program("kube-apiserver")).parent
        server = self._run(
            programs / "kube-apiserver",
            *(f"--etcd-servers={self._etcd}", "--watch-cache=false", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--secure-port={self.port}", "--endpoint-reconciler-type=none"),
            *(f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        eventually(lambda: self._answers(server), PATIENCE_S)
        self.api = Api(self.enter_context(self.client(self._token)))
        shared = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        self._run(programs / "kube-controller-manager", *shared, f"--controllers={_CONTROLLERS}")
        self._run(programs / "kube-scheduler", *shared)
        return self

    def client(self, token):
        return httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.certificate),
            trust_env=False,
            timeout=PATIENCE_S,
        )

    def write_kubeconfig(self, path, token, port=None):
        server = f"https://127.0.0.1:{port or self.port}"
        cluster = {"server": server, "certificate-authority": str(self.certificate)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(json.dumps(kubeconfig))
        return path

    def namespace(self, level="restricted"):
        """A new one that enforces this Pod Security level."""
        name, labels = f"test-{secrets.token_hex(3)}", {"pod-security.kubernetes.io/enforce": level}
        self.api.create("namespaces", name, metadata={"labels": labels})
        api = Api(self.api.http, name)
        eventually(lambda: api.list("serviceaccounts"), PATIENCE_S)
        return api

    def helm(self, api, *arguments, **options):
        return helm(*arguments, "-n", api.namespace, kubeconfig=self.kubeconfig, **options)

    def forget_history(self):
        """Compact etcd, so that a watch from any earlier version has expired."""
        with httpx.Client(base_url=self._etcd, trust_env=False, timeout=PATIENCE_S) as etcd:
            revision = etcd.post("/v3/kv/range", json={"key": "AA=="}).json()["header"]["revision"]
            etcd.post("/v3/kv/compaction", json={"revision": revision}).raise_for_status()

    def _run(self, path, *flags):
        return self.enter_context(daemon(self.folder / f"{Path(path).name}.log", path, *flags))

    def _answers(self, server):
        assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
        try:
            with self.client(self._token) as http:
                return http.get("/readyz").is_success
        except (OSError, httpx.HTTPError):
            return False
