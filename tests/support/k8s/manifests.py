"""Reading what the chart has rendered."""

import re

from typer.main import get_command

from batonkv.cli.main import app


def pod_of(objects, component):
    """Of a group, the leader."""
    if group := objects.get(("LeaderWorkerSet", name := f"llm-batonkv-{component}")):
        return group["spec"]["leaderWorkerTemplate"]["leaderTemplate"]["spec"]
    return objects["Deployment", name]["spec"]["template"]["spec"]


def matches(selector, labels):
    rules = selector.get("matchExpressions", [])
    return selector["matchLabels"].items() <= labels.items() and all(
        labels.get(rule["key"]) in rule["values"] for rule in rules
    )


def expanded(text, variables):
    """As a kubelet does it."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def flags_of(pod, **variables):
    """The container's arguments, as the real command line reads them."""
    (container,) = pod["containers"]
    variables = {"LWS_WORKER_INDEX": "0"} | variables
    name, arguments = container["command"][1], [expanded(a, variables) for a in container["args"]]
    return get_command(app).commands[name].make_context(name, arguments).params


def env_of(pod):
    return {v["name"]: v.get("value") or v["valueFrom"] for v in pod["containers"][0]["env"]}
