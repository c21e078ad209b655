"""The LeaderWorkerSet's definition, and a stand-in for its controller and its webhook.

The published definition is not fetched. The fields that the chart may use are set down here with
their published constraints, and the pods' schema is the API server's own, from whose types the
published one is generated. `LWS_DEFINITION` names a copy of the published file, to use instead.
"""

import os
import threading
from copy import deepcopy
from pathlib import Path

import yaml

from support.fleet import eventually
from support.k8s.control_plane import PATIENCE_S

GROUP, LABEL = "leaderworkerset.x-k8s.io", "leaderworkerset.sigs.k8s.io"
_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "format": "int32"}
_EITHER = {"anyOf": [{"type": "integer"}, _TEXT], "x-kubernetes-int-or-string": True}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_KEPT = "type", "format", "required", "x-kubernetes-list-type", "x-kubernetes-list-map-keys"


def define(plane):
    http = plane.api.http
    if not http.get(f"/apis/{GROUP}/v1").is_success:
        path = os.environ.get("LWS_DEFINITION")
        definition = yaml.safe_load(Path(path).read_text()) if path else _definition(http)
        reply = http.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition
        )
        assert reply.is_success, reply.text
    eventually(lambda: http.get(plane.api.path("leaderworkersets")).is_success, PATIENCE_S)


def _definition(http):
    schemas = http.get("/openapi/v3/api/v1").json()["components"]["schemas"]
    pod = _fields(
        metadata=_fields(labels=_TEXTS, annotations=_TEXTS),
        spec=_inlined(schemas["io.k8s.api.core.v1.PodSpec"], schemas),
    )
    spec = _fields(
        "leaderWorkerTemplate",
        replicas=_COUNT | {"default": 1, "minimum": 0},
        startupPolicy=_one_of("LeaderCreated", "LeaderReady"),
        rolloutStrategy=_fields(
            "type",
            type=_one_of("RollingUpdate"),
            rollingUpdateConfiguration=_fields(maxSurge=_EITHER, maxUnavailable=_EITHER),
        ),
        leaderWorkerTemplate=_fields(
            "workerTemplate",
            size=_COUNT | {"default": 1},
            restartPolicy=_one_of("RecreateGroupOnPodRestart", "None"),
            leaderTemplate=pod,
            workerTemplate=pod,
        ),
    )
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"scale": scale}}
    return {
        "metadata": {"name": f"leaderworkersets.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"},
            "versions": [version | {"schema": {"openAPIV3Schema": _fields(spec=spec)}}],
        },
    }


def _fields(*required, **properties):
    return {"type": "object", "required": required, "properties": properties}


def _one_of(default, *others):
    return _TEXT | {"enum": [default, *others], "default": default}


def _inlined(schema, schemas):
    if reference := schema.get("allOf", [schema])[0].get("$ref"):
        name = reference.rpartition("/")[2]
        if name.endswith((".Quantity", ".IntOrString")):
            return _EITHER
        return _inlined(schemas[name], schemas)
    plain = {key: schema[key] for key in _KEPT if key in schema}
    for key in {"items", "additionalProperties"} & schema.keys():
        plain[key] = _inlined(schema[key], schemas)
    for name, field in schema.get("properties", {}).items():
        inlined = _inlined(field, schemas)
        if field.get("default", {}) != {} and name not in schema.get("required", ()):
            inlined = inlined | {"default": field["default"]}  # a list's keys need theirs
        plain.setdefault("properties", {})[name] = inlined
    return plain


def variables_of(pod):
    """What the webhook gives a pod's containers, but with the leader's pod for its address."""
    name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
    if f"{LABEL}/name" not in labels:
        return {}
    leader = _leader_of(pod)
    index = "0" if name == leader else name.rpartition("-")[2]
    return {"LWS_LEADER_ADDRESS": leader, "LWS_WORKER_INDEX": index}


def _leader_of(pod):
    return pod["metadata"]["labels"].get(f"{LABEL}/leader-name", pod["metadata"]["name"])


class Controller(threading.Thread):
    """Like the real one, it has StatefulSets make the pods: one of leaders, and one a group."""

    def __init__(self, api):
        super().__init__(daemon=True)
        self.api, self._stopping, self._error = api, threading.Event(), None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()
        assert not self._error, repr(self._error)

    def run(self):
        try:
            while not self._stopping.wait(0.2):
                self.sync()
        except Exception as error:
            self._error = error

    def sync(self):
        made = {each["metadata"]["name"]: each["spec"] for each in self.api.list("statefulsets")}
        for each in self.api.list("leaderworkersets"):
            name, replicas = each["metadata"]["name"], each["spec"]["replicas"]
            group, own = each["spec"]["leaderWorkerTemplate"], {f"{LABEL}/name": name}
            if name not in made:
                labels = own | {f"{LABEL}/worker-index": "0"}
                self._make(name, labels, group["leaderTemplate"], range(replicas))
            elif made[name]["replicas"] != replicas:
                self.api.patch(f"statefulsets/{name}", spec={"replicas": replicas})
            listed = self.api.list("pods", labelSelector=f"{LABEL}/name={name}")
            staying = {p["metadata"]["name"]: p["metadata"] for p in listed if not _is_deleted(p)}
            for pod in listed:
                if not (leader := staying.get(_leader_of(pod))):
                    continue
                if _is_deleted(pod) or _has_restarted(pod):
                    self._recreate(leader, pod)
                elif leader["name"] not in made:
                    labels = own | {f"{LABEL}/leader-name": leader["name"]}
                    owner = {"apiVersion": "v1", "kind": "Pod", "blockOwnerDeletion": True}
                    owner |= {"name": leader["name"], "uid": leader["uid"], "controller": True}
                    ordinals, template = range(1, group["size"]), group["workerTemplate"]
                    made[leader["name"]] = self._make(
                        leader["name"], labels, template, ordinals, ownerReferences=[owner]
                    )

    def _make(self, name, labels, template, ordinals, **metadata):
        template = deepcopy(template)
        template["metadata"]["labels"] |= labels
        spec = {
            "replicas": len(ordinals),
            "ordinals": {"start": ordinals.start},
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "template": template,
        }
        return self.api.create("statefulsets", name, metadata=metadata, spec=spec)

    def _recreate(self, leader, pod):
        # An older pod is of the group that had this name before.
        if pod["metadata"]["creationTimestamp"] >= leader["creationTimestamp"]:
            options = {"propagationPolicy": "Foreground", "preconditions": {"uid": leader["uid"]}}
            self.api.http.request("DELETE", self.api.path(f"pods/{leader['name']}"), json=options)


def _is_deleted(pod):
    return "deletionTimestamp" in pod["metadata"]


def _has_restarted(pod):
    return any(each["restartCount"] for each in pod["status"].get("containerStatuses", ()))
