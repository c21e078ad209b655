"""A stand-in for one machine's kubelet and kube-proxy. The real scheduler gives it its pods."""

import random
import secrets
import threading
import time
from contextlib import ExitStack
from functools import partial
from itertools import count

import httpx

from support.k8s.forwarder import Forwarder
from support.k8s.pod import Pod

TOLERATION = {"key": "stand-in", "operator": "Exists"}  # pods without it stay pending


class Kubelet(ExitStack):
    def __init__(self, plane, api, folder):
        super().__init__()
        self.plane, self.api, self.folder = plane, api, folder
        self.name, self.stopping = f"machine-{secrets.token_hex(3)}", threading.Event()
        self.pods, self.services = {}, {}  # by uid, the ended too; and addresses by DNS name
        # All of 127.0.0.0/8 is loopback. A part of its own keeps two test runs apart.
        self._subnet = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self._error = None

    def start(self, gpus):
        self.api_route = self.enter_context(Forwarder(lambda: ("127.0.0.1", self.plane.port)))
        fresh = httpx.Limits(max_keepalive_connections=0)
        # A kubelet checks no certificate.
        self.prober = self.enter_context(httpx.Client(trust_env=False, verify=False, limits=fresh))
        taint = {"key": TOLERATION["key"], "effect": "NoSchedule"}
        self.plane.api.create("nodes", self.name, spec={"taints": [taint]})
        self.set_gpus(gpus)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def set_gpus(self, gpus):
        room = {"cpu": "64", "memory": "512Gi", "pods": "100", "nvidia.com/gpu": str(gpus)}
        status = {"capacity": room, "allocatable": room}
        self.plane.api.patch(f"nodes/{self.name}/status", status=status)

    def check(self):
        """Fails if the stand-in or any container has."""
        assert not self._error, repr(self._error)
        for pod in list(self.pods.values()):
            assert not pod.error, f"{pod.name}: {pod.error!r}"
            assert pod.starts <= 1, f"{pod.name} was restarted:\n{pod.log()}"

    def running(self, *components):
        """The pods that are not being deleted."""
        return [
            pod
            for pod in list(self.pods.values())
            if pod.labels["app.kubernetes.io/component"] in components and not pod.deleted_at
        ]

    def address_of(self, name):
        pods = [pod for pod in list(self.pods.values()) if not pod.deleted_at]
        return next((pod.address for pod in pods if pod.name == name), None)

    def close(self):
        self.stopping.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.join()
        self.plane.api.call("DELETE", f"nodes/{self.name}")
        super().close()

    def _run(self):
        try:
            while not self.stopping.wait(0.2):
                self._sync()
        except Exception as error:
            self._error = error

    def _sync(self):
        for manifest in self.api.list("pods", fieldSelector=f"spec.nodeName={self.name}"):
            uid = manifest["metadata"]["uid"]
            if uid not in self.pods:
                self._open_services()
                self.pods[uid] = Pod(self, manifest, self._free_address())
                self.pods[uid].start()
            if "deletionTimestamp" in manifest["metadata"] and not self.pods[uid].deleted_at:
                self.pods[uid].deleted_at = time.monotonic()

    def _free_address(self):
        """The lowest, so that a new pod takes the address of one that has gone."""
        taken = {pod.address for pod in self.pods.values() if pod.is_alive()}
        return next(a for n in count(1) if (a := f"{self._subnet}.{n}") not in taken)

    def _open_services(self):
        for service in self.api.list("services"):
            name = f"{service['metadata']['name']}.{self.api.namespace}.svc"
            if name not in self.services:
                (port,) = service["spec"]["ports"]
                self.services[name] = address = f"{self._subnet}.{200 + len(self.services)}"
                choose = partial(self._endpoint, service["spec"]["selector"], port["targetPort"])
                self.enter_context(Forwarder(choose, (address, port["port"])))

    def _endpoint(self, selector, port):
        endpoints = [
            (pod.address, pod.port(port))
            for pod in list(self.pods.values())
            if pod.takes_connections and selector.items() <= pod.labels.items()
        ]
        return random.choice(endpoints) if endpoints else None
