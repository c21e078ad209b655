"""The chart's HTTPRoute, ScaledObjects, PodMonitor and rules, against their projects' schemas.

The real API server gets those of older releases. For recent ones, the kubernetes-models packages
have only validators. Both lack the CEL rules.
"""

import json
import subprocess
from copy import deepcopy

import pytest

from support.clients import PATH, npm_package
from support.fleet import eventually
from support.k8s.control_plane import CHART, PATIENCE_S, render
from support.k8s.definitions import definition_of

pytestmark = pytest.mark.real

VALIDATORS = {  # by API group
    "gateway.networking.k8s.io": "@kubernetes-models/gateway-api@2.0.0",
    "keda.sh": "@kubernetes-models/keda@2.0.0",
    "monitoring.coreos.com": "@kubernetes-models/prometheus-operator@6.0.0",
}
# A validator lets unknown fields pass, but it never reads them.
CHECK = """
const [module, text] = process.argv.slice(1), object = JSON.parse(text), unread = new Set();
function watched(value, path) {
  if (value === null || typeof value !== "object") return value;
  for (const key of Object.keys(value)) {
    unread.add(`${path}/${key}`);
    value[key] = watched(value[key], `${path}/${key}`);
  }
  const get = (_, key) => (unread.delete(`${path}/${String(key)}`), value[key]);
  return new Proxy(value, { get });
}
const model = new (await import(module))[object.kind](object);
model.spec = watched(object.spec, "spec");
model.validate();
if (unread.size) throw new Error(`unknown fields: ${[...unread]}`);
"""
VALUES = {
    "model": {"name": "org/model"},
    "httpRoute": {
        "enabled": True,
        "parentRefs": [{"name": "public", "namespace": "edge"}],
        "hostnames": ["*.llm.test"],
    },
    "tls": {"existingSecret": "public"},
    "prefill": {"autoscaling": {"enabled": True}},
    "decode": {"autoscaling": {"enabled": True}},
    "monitoring": {
        "prometheusUrl": "http://prometheus.test",
        "podMonitor": {"enabled": True},
        "alerts": {"enabled": True},
    },
}
LISTS = {  # one in each kind's spec
    "HTTPRoute": "rules",
    "ScaledObject": "triggers",
    "PodMonitor": "podMetricsEndpoints",
    "PrometheusRule": "groups",
}


def objects_of(kind, **options):
    return [each for each in render(VALUES, **options).values() if each["kind"] == kind]


def complaints(manifest):
    package = VALIDATORS[manifest["apiVersion"].split("/")[0]]
    module = f"{package.rpartition('@')[0]}/{manifest['apiVersion']}/{manifest['kind']}"
    command = "node", "--input-type=module", "--eval", CHECK, module, json.dumps(manifest)
    folder = npm_package(package, "--ignore-scripts")
    result = subprocess.run(command, cwd=folder, env={"PATH": PATH}, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def spoilt(manifest, field):
    """With an unknown field in that list, and with text in the list's place."""
    misspelt, mistyped = deepcopy(manifest), deepcopy(manifest)
    misspelt["spec"][field][0]["misspelt"] = 1
    mistyped["spec"][field] = "text"
    return misspelt, mistyped


@pytest.mark.parametrize(("kind", "field"), LISTS.items())
def test_an_object_fits_its_schema_and_a_spoilt_one_does_not(kind, field):
    manifests = objects_of(kind)
    assert {complaints(manifest) for manifest in manifests} == {""}
    misspelt, mistyped = spoilt(manifests[0], field)
    assert f"unknown fields: spec/{field}/0/misspelt" in complaints(misspelt)
    assert "must be array" in complaints(mistyped)


def path_of(manifest, api):
    return f"/apis/{manifest['apiVersion']}/namespaces/{api.namespace}/{manifest['kind'].lower()}s"


@pytest.fixture(scope="module")
def api(plane):
    """A namespace, on a server that knows the four kinds."""
    api, examples = plane.namespace(), [objects_of(kind)[0] for kind in LISTS]
    for each in examples:
        definition = definition_of(each["apiVersion"], each["kind"])
        reply = api.http.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition
        )
        assert reply.is_success, reply.text
    eventually(lambda: all(api.http.get(path_of(e, api)).is_success for e in examples), PATIENCE_S)
    return api


@pytest.mark.parametrize(("kind", "field"), LISTS.items())
def test_the_api_server_takes_an_object_strictly_and_refuses_a_spoilt_one(api, kind, field):
    def refusal(manifest):
        strictly = {"fieldValidation": "Strict", "dryRun": "All"}
        reply = api.http.post(path_of(manifest, api), json=manifest, params=strictly)
        return "" if reply.is_success else reply.json()["message"]

    manifests = objects_of(kind, namespace=api.namespace)
    assert {refusal(manifest) for manifest in manifests} == {""}
    misspelt, mistyped = spoilt(manifests[0], field)
    assert f'unknown field "spec.{field}[0].misspelt"' in refusal(misspelt)
    assert "must be of type array" in refusal(mistyped)


def test_helm_installs_them_and_removes_them(plane, api):
    paths = [path_of(objects_of(kind)[0], api) for kind in LISTS]

    def counts():
        return [len(api.http.get(path).json()["items"]) for path in paths]

    assert not plane.helm(api, "install", "llm", CHART, values=VALUES).stderr
    assert counts() == [1, 2, 1, 1]
    plane.helm(api, "uninstall", "llm")
    assert counts() == [0] * 4
