"""A real Prometheus, set up from the chart's PodMonitor and rules as the operator would."""

import json
import re
from contextlib import contextmanager

import httpx

from support.fleet import eventually, free_port, http
from support.k8s.control_plane import PATIENCE_S, daemon
from support.programs import program


class Prometheus:
    def __init__(self, url):
        self.url = url

    def get(self, path, **params):
        reply = http.get(f"{self.url}/api/v1/{path}", params=params)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def query(self, expression, **params):
        return self.get("query", query=expression, **params)["result"]

    def values(self, expression, label, **params):
        return {r["metric"][label]: float(r["value"][1]) for r in self.query(expression, **params)}


@contextmanager
def prometheus(folder, kubeconfig, monitor, rules):
    (folder / "rules.yml").write_text(json.dumps(rules["spec"]))
    config = {
        "global": {"evaluation_interval": "1s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [_scrape_config(monitor, kubeconfig)],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
    with daemon(log, program("prometheus"), *flags, f"--web.listen-address={address}") as process:

        def ready():
            assert process.poll() is None, log.read_text()
            try:
                return http.get(f"http://{address}/-/ready").is_success
            except httpx.HTTPError:
                return False

        eventually(ready, PATIENCE_S)
        yield Prometheus(f"http://{address}")


def _scrape_config(monitor, kubeconfig):
    selector, (endpoint,) = monitor["spec"]["selector"], monitor["spec"]["podMetricsEndpoints"]
    kept = {f"label_{key}": value for key, value in selector["matchLabels"].items()}
    kept |= {f"label_{e['key']}": "|".join(e["values"]) for e in selector["matchExpressions"]}
    kept["container_port_name"] = endpoint["port"]
    relabelings = [
        {"action": "keep", "source_labels": [re.sub(r"\W", "_", f"__meta_kubernetes_pod_{name}")]}
        | {"regex": value}
        for name, value in kept.items()
    ]
    relabelings += [
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
    ]
    relabelings += [
        {
            "action": r["action"],
            "source_labels": r["sourceLabels"],
            "target_label": r["targetLabel"],
        }
        | {key: r[key] for key in ("regex", "replacement") if key in r}
        for r in endpoint["relabelings"]
    ]
    namespaces = {"names": [monitor["metadata"]["namespace"]]}
    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [
            {"role": "pod", "kubeconfig_file": str(kubeconfig), "namespaces": namespaces}
        ],
        "tls_config": {
            "insecure_skip_verify": endpoint.get("tlsConfig", {}).get("insecureSkipVerify", False)
        },
        "relabel_configs": relabelings,
    }
