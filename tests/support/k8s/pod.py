"""One pod's containers as local processes, with the life that a kubelet would give them.

There is no image and no network of its own. So a mount path becomes a folder, a Service's name
becomes its forwarder's address, and the wildcard address becomes the pod's, on loopback.
"""

import base64
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import httpx

from support.fleet import Server
from support.k8s.confinement import can_confine, confined
from support.k8s.control_plane import Api
from support.k8s.leader_worker_sets import variables_of
from support.k8s.manifests import expanded
from support.programs import program

_PROXY_LAG_S = 0.5  # a Service hears late that a pod is going


class Pod(threading.Thread):
    def __init__(self, kubelet, manifest, address):
        super().__init__(daemon=True)
        self.kubelet, self.spec, self.address = kubelet, manifest["spec"], address
        self.name, self.labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        self.api = Api(kubelet.plane.api.http, manifest["metadata"]["namespace"])
        self.folder = kubelet.folder / manifest["metadata"]["uid"]
        (self.container,), self._injected = self.spec["containers"], variables_of(manifest)
        self.ready, self.starts, self.failures = False, 0, Counter()
        self.process = self.deleted_at = self.error = None
        self.folder.mkdir()
        (self.folder / "log").touch()

    @property
    def server(self):
        return Server(f"http://{self.address}:{self.port('http')}")

    @property
    def takes_connections(self):
        return self.ready and time.monotonic() < (self.deleted_at or float("inf")) + _PROXY_LAG_S

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def log(self):
        return (self.folder / "log").read_text()

    def run(self):
        try:
            self._live()
        except Exception as error:
            self.error = error
        finally:
            self.ready = False
            if self.process:
                self.process.kill()
                self.process.wait()

    def _live(self):
        self._report("Pending")
        for container in self.spec.get("initContainers", []):
            if self._start(container):
                while self._wait(0.05) and self.process.poll() is None:
                    pass
                assert not self.process.poll(), self.log()
        while self._start(self.container):
            self.starts += 1
            self._report("Running")
            self._probe_until_it_ends()
            if self.spec["restartPolicy"] == "Never":
                self._report("Failed" if self.process.returncode else "Succeeded")
                while self._wait(0.05):
                    pass
            elif self.process.poll() is not None:
                self._report("Running")
                self._wait(1)
        if not self.kubelet.stopping.is_set():
            self._terminate()

    def _wait(self, seconds):
        """False once the pod is to end."""
        return not self.kubelet.stopping.wait(seconds) and not self.deleted_at

    def _probe_until_it_ends(self):
        probes = {k: self.container.get(f"{k}Probe") for k in ("startup", "readiness", "liveness")}
        started, due = not probes["startup"], dict.fromkeys(probes, 0.0)
        self.failures.clear()
        while self._wait(0.05) and self.process.poll() is None:
            for kind in ("readiness", "liveness") if started else ("startup",):
                if not (probe := probes[kind]) or time.monotonic() < due[kind]:
                    continue
                due[kind] = time.monotonic() + probe["periodSeconds"]
                passed = self._passes(probe)
                self.failures[kind] = 0 if passed else self.failures[kind] + 1
                failed = self.failures[kind] >= probe["failureThreshold"]
                started |= passed
                if kind == "readiness" and (passed or failed) and passed != self.ready:
                    self._report("Running", ready=passed)
                elif kind != "readiness" and failed:
                    self.process.kill()

    def _passes(self, probe):
        timeout = probe["timeoutSeconds"]
        try:
            if get := probe.get("httpGet"):
                url = f"{get['scheme']}://{self.address}:{self.port(get['port'])}{get['path']}"
                return self.kubelet.prober.get(url, timeout=timeout).is_success
            address = self.address, self.port(probe["tcpSocket"]["port"])
            socket.create_connection(address, timeout).close()
        except (OSError, httpx.HTTPError):
            return False
        return True

    def _terminate(self):
        if self.process and self.process.poll() is None:
            hook = self.container.get("lifecycle", {}).get("preStop")
            self.kubelet.stopping.wait(hook["sleep"]["seconds"] if hook else 0)
            self.process.terminate()
            deadline = self.deleted_at + self.spec["terminationGracePeriodSeconds"]
            while self.process.poll() is None and not self.kubelet.stopping.wait(0.05):
                if time.monotonic() > deadline:
                    self.process.kill()
        self.api.http.delete(self.api.path(f"pods/{self.name}"), params={"gracePeriodSeconds": 0})

    def _report(self, phase, ready=False):
        self.ready, restarts = ready, max(self.starts - 1, 0)
        status = {
            "phase": phase,
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{"name": self.container["name"], "restartCount": restarts}],
        }
        self.api.patch(f"pods/{self.name}/status", status=status)

    def _start(self, container):
        if not self._wait(0):
            return False
        mounts = {
            m["mountPath"]: self._volume(m["name"]) for m in container.get("volumeMounts", [])
        }
        env = dict(self._injected)
        if leader := env.get("LWS_LEADER_ADDRESS"):
            while not (address := self.kubelet.address_of(leader)):
                if not self._wait(0.25):
                    return False
            env["LWS_LEADER_ADDRESS"] = address
        for variable in container.get("env", []):
            if source := variable.get("valueFrom"):
                while (value := self._secret(**source["secretKeyRef"])) is None:
                    if not self._wait(0.25):
                        return False
            else:
                value = self._localise(variable.get("value", ""), env, mounts)
            env[variable["name"]] = value
        name, *arguments = container["command"] + container["args"]
        command = [
            program(name) if name == "redis-server" else Path(sys.executable).with_name(name)
        ]
        command += [self._localise(argument, env, mounts) for argument in arguments]
        image = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        env = image | {"TMPDIR": mounts.get("/tmp", "/tmp")} | env
        if self.spec.get("automountServiceAccountToken", True):
            token, port = (
                self.api.token(self.spec["serviceAccountName"]),
                self.kubelet.api_route.port,
            )
            env["KUBECONFIG"] = self.kubelet.plane.write_kubeconfig(self.folder / "kc", token, port)
        if can_confine() and container["securityContext"]["readOnlyRootFilesystem"]:
            user = self.spec["securityContext"]["runAsUser"]
            command = confined(command, user, [self.folder, *mounts.values()])
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, env=env, cwd="/", stdout=log, stderr=log)
        return True

    def _secret(self, name, key):
        value = self.api.get(f"secrets/{name}").get("data", {}).get(key)
        return value and base64.b64decode(value).decode()

    def _volume(self, name):
        volume = next(volume for volume in self.spec["volumes"] if volume["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            bound = self.api.get(f"persistentvolumeclaims/{claim['claimName']}")["spec"]
            stored = self.kubelet.plane.api.get(f"persistentvolumes/{bound['volumeName']}")
            return stored["spec"]["hostPath"]["path"]
        (self.folder / name).mkdir(exist_ok=True)
        self.sync_secrets()
        return str(self.folder / name)

    def sync_secrets(self):
        """A kubelet does this every minute or so."""
        for volume in (each for each in self.spec["volumes"] if "secret" in each):
            (folder := self.folder / volume["name"]).mkdir(exist_ok=True)
            for item in volume["secret"]["items"]:
                text = self._secret(volume["secret"]["secretName"], item["key"])
                (folder / "new").write_text(text)
                (folder / "new").replace(folder / item["path"])

    def _localise(self, text, env, mounts):
        text = expanded(text, env)
        text = re.sub(r"[\w-]+\.[\w-]+\.svc", lambda m: self.kubelet.services[m[0]], text)
        for mount, folder in mounts.items():
            text = text.replace(f"={mount}/", f"={folder}/")
        return mounts.get(text, text.replace("0.0.0.0", self.address))
