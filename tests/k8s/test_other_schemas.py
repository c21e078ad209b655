"""The chart's HTTPRoute, ScaledObjects, PodMonitor and rules, against their projects' schemas.

The kubernetes-models packages compile those schemas to validators. They lack the CEL rules.
"""

import json
import shutil
import subprocess

import pytest

from support.k8s.control_plane import render
from support.programs import unavailable

pytestmark = pytest.mark.real

PACKAGES = {  # by API group
    "gateway.networking.k8s.io": ("@kubernetes-models/gateway-api", "2.0.0"),
    "keda.sh": ("@kubernetes-models/keda", "2.0.0"),
    "monitoring.coreos.com": ("@kubernetes-models/prometheus-operator", "6.0.0"),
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
    "prefill": {"autoscaling": {"enabled": True}},
    "decode": {"autoscaling": {"enabled": True}},
    "monitoring": {
        "prometheusUrl": "http://prometheus.test",
        "podMonitor": {"enabled": True},
        "alerts": {"enabled": True},
    },
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    npm = shutil.which("npm") or unavailable("npm is not installed")
    folder, packages = tmp_path_factory.mktemp("schemas"), map("@".join, PACKAGES.values())
    subprocess.run([npm, "install", "--ignore-scripts", "--prefix", folder, *packages], check=True)

    def of(manifest):
        package, _ = PACKAGES[manifest["apiVersion"].split("/")[0]]
        module = f"{package}/{manifest['apiVersion']}/{manifest['kind']}"
        command = "node", "--input-type=module", "--eval", CHECK, module, json.dumps(manifest)
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return result.stderr if result.returncode else ""

    return of


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("HTTPRoute", "rules"),
        ("ScaledObject", "triggers"),
        ("PodMonitor", "podMetricsEndpoints"),
        ("PrometheusRule", "groups"),
    ],
)
def test_an_object_fits_its_schema_and_a_spoilt_one_does_not(complaints, kind, field):
    manifests = [each for each in render(VALUES).values() if each["kind"] == kind]
    assert {complaints(manifest) for manifest in manifests} == {""}
    spec = manifests[0]["spec"]
    spec[field][0]["misspelt"] = 1
    assert f"unknown fields: spec/{field}/0/misspelt" in complaints(manifests[0])
    spec[field] = "text"
    assert "must be array" in complaints(manifests[0])
