"""The chart's values, and what `helm upgrade` needs to stay the same in its objects."""

import json
from pathlib import Path

import yaml

import batonkv
from support.k8s.control_plane import helm

from . import facts

CHART = Path(batonkv.__file__).parent / "charts" / "batonkv"
_ON = {"enabled": True}
_EVERY_OBJECT = {
    "model": {"name": "org/model"},
    "modelCache": {"create": True},
    "prefill": {"autoscaling": _ON},
    "decode": {"autoscaling": _ON},
    "ingress": _ON | {"host": "llm.test"},
    "monitoring": {"prometheusUrl": "http://prometheus.test"}
    | dict.fromkeys(("podMonitor", "alerts", "dashboards"), _ON),
}
# The long one is past what a name may hold, and the other has the chart's own name in it.
_RELEASE_NAMES = "llm", "batonkv", "a-release-whose-name-is-as-long-as-helm-lets-it-be-x"


def observe(_):
    schema = json.loads((CHART / "values.schema.json").read_text())
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    del defaults["redis"]["image"]["tag"]  # it follows Redis's own releases
    surface = {"values": facts.of_schema(schema, schema), "defaults": set(_leaves(defaults))}
    for release in _RELEASE_NAMES:
        text = helm("template", release, CHART, values=_EVERY_OBJECT).stdout
        objects = {f"{o['kind']} {o['metadata']['name']}": o for o in yaml.safe_load_all(text) if o}
        surface[f"objects of {release}"] = set(objects)
        if release == _RELEASE_NAMES[0]:
            surface |= {name: lasting for name, o in objects.items() if (lasting := _lasting(o))}
    return surface


def _lasting(item):
    """What cannot be changed in place, or what others refer to."""
    spec = item.get("spec", {})
    match item["kind"]:
        case "Deployment":
            containers = spec["template"]["spec"]["containers"]
            selector = json.dumps(spec["selector"], sort_keys=True)
            return {f"selects {selector}", *(f"container {c['name']}" for c in containers)}
        case "Service":
            return {f"port {port.get('name')} {port['port']}" for port in spec["ports"]}
        case "PrometheusRule":
            return {rule["alert"] for group in spec["groups"] for rule in group["rules"]}
    return None


def _leaves(value, path=""):
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, f"{path}/{key}")
    else:
        yield from (
            f"{path} has {json.dumps(v)}" for v in (value if type(value) is list else [value])
        )
