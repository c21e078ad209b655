"""Reading what the chart has rendered."""

from typer.main import get_command

from batonkv.cli.main import app


def pod_of(objects, component):
    return objects["Deployment", f"llm-batonkv-{component}"]["spec"]["template"]["spec"]


def flags_of(pod):
    """The container's arguments, as the real command line reads them."""
    (container,) = pod["containers"]
    name, arguments = container["command"][1], [a.replace("$$", "$") for a in container["args"]]
    return get_command(app).commands[name].make_context(name, arguments).params


def env_of(pod):
    return {v["name"]: v.get("value") or v["valueFrom"] for v in pod["containers"][0]["env"]}
