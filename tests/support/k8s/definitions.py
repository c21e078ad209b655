"""Other projects' custom resources, defined by the schemas in their releases' own definitions.

Those files are not fetched whole. These releases of kubernetes-models hold each one's schema as
JSON, without its `x-kubernetes-` extensions, and so without its CEL rules.
"""

import json
import re

from support.clients import npm_package

PACKAGES = {  # by API group
    "gateway.networking.k8s.io": "@kubernetes-models/gateway-api@0.5.1",  # of Gateway API 1.0.0
    "keda.sh": "@kubernetes-models/keda@0.3.2",  # of KEDA 2.10.1
    "monitoring.coreos.com": "@kubernetes-models/prometheus-operator@4.0.0",  # of 0.57.0
}
_GATEWAY_APPROVAL = {"api-approved.kubernetes.io": "unapproved, for a test"}  # k8s.io needs one


def definition_of(api_version, kind):
    group, version = api_version.split("/")
    folder = npm_package(PACKAGES[group], "--ignore-scripts")
    module = (folder / api_version / f"{kind}.mjs").read_text()
    (text,) = re.findall(r"^const schema = (\{.*?^\});", module, re.MULTILINE | re.DOTALL)
    spec = json.loads(text, object_hook=_as_published)["properties"]["spec"]
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    plural = f"{kind.lower()}s"
    return {
        "metadata": {"name": f"{plural}.{group}", "annotations": _GATEWAY_APPROVAL},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def _as_published(schema):
    """The package lets every optional field be null, and drops the mark of an int-or-string."""
    schema.pop("nullable", None)
    if {"type": "null"} in schema.get("oneOf", ()):
        return schema["oneOf"][0]
    if schema.get("anyOf") == [{"type": "integer"}, {"type": "string"}]:
        schema["x-kubernetes-int-or-string"] = True
    return schema
