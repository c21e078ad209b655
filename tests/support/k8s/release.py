"""The chart installed and running under the stand-in kubelet, and clients that keep it busy."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx

from support.fleet import eventually
from support.k8s.control_plane import CHART, PATIENCE_S
from support.models import ids

API_KEY = "the-api-key"
_SEEDS = count()


class Release:
    def __init__(self, plane, api, kubelet, values):
        self.plane, self.api, self.kubelet, self.values = plane, api, kubelet, values
        # A new connection for each request, so that the Service spreads them over the routers.
        self.http = httpx.Client(
            headers={"authorization": f"Bearer {API_KEY}"},
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
            timeout=PATIENCE_S,
        )

    @property
    def url(self):
        return f"http://{self.kubelet.services[f'llm-batonkv.{self.api.namespace}.svc']}:8000"

    def helm(self, *arguments, **options):
        return self.plane.helm(self.api, *arguments, **options)

    def upgrade(self):
        self.helm("upgrade", "--install", "llm", CHART, values=self.values)

    def scale(self, **replicas):
        for component, number in replicas.items():
            self.values[component]["replicas"] = number
        self.upgrade()

    def pods(self, *components):
        return self.kubelet.running(*components)

    def wait(self, condition):
        """As `eventually`, but it asks less often, and gives up as soon as a container fails."""

        def check():
            self.kubelet.check()
            return condition() or time.sleep(0.2)

        return eventually(check, PATIENCE_S)

    def print_logs(self):
        """Shown only if the test has failed."""
        for pod in list(self.kubelet.pods.values()):
            lines = [line for line in pod.log().splitlines() if " request " not in line]
            print(pod.name, *lines[-20:], sep="\n")

    def nodes_seen_by(self, router):
        nodes = self.http.get(f"{router.server.url}/cluster").json()["nodes"]
        return {node["url"] for node in nodes if not node["leaving"]}

    def wait_settled(self, *components):
        """Until these Deployments have rolled out, and every router uses just their nodes."""
        for component in components or ("redis", "prefill", "decode", "router"):
            self.wait(lambda name=component: self._rolled_out(name))
        urls = {pod.server.url for pod in self.pods("prefill", "decode")}
        self.wait(lambda: all(self.nodes_seen_by(pod) == urls for pod in self.pods("router")))

    def complete(self, prompt, max_tokens, n=1):
        """A streamed greedy completion: its headers, and its tokens."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "n": n}
        reply = self.http.post(f"{self.url}/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        *events, last = [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]
        assert last == "[DONE]" and all("choices" in event for event in events), reply.text
        tokens = [t for event in events for t in json.loads(event)["choices"][0]["token_ids"]]
        assert len(tokens) == n * max_tokens
        return reply.headers, tokens

    @contextmanager
    def under_load(self, clients, max_tokens, pause_s=0.0, n=1):
        """Yields a growing list of (prompt, headers, tokens). Raises if any request has failed."""
        replies, stop = [], threading.Event()

        def client():
            while not stop.wait(pause_s):
                prompt = ids(64, seed=next(_SEEDS))
                replies.append((prompt, *self.complete(prompt, max_tokens, n)))

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client) for _ in range(clients)]
            try:
                yield replies
            finally:
                stop.set()
                for each in running:
                    each.result()

    def _rolled_out(self, component):
        pods = [pod for pod in list(self.kubelet.pods.values()) if f"-{component}-" in pod.name]
        if any(pod.is_alive() and (pod.deleted_at or not pod.ready) for pod in pods):
            return False
        deployment = self.api.get(f"deployments/llm-batonkv-{component}")
        status, wanted = deployment["status"], deployment["spec"]["replicas"]
        counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")}
        current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        return current and counts == {wanted} == {len(self.pods(component))}


def panel_queries(release):
    """By title, with Grafana's variables filled in, but for the window."""
    queries = {}
    for path in CHART.glob("dashboards/*.json"):
        text = path.read_text().replace("$namespace", release.api.namespace)
        dashboard = json.loads(text.replace("$release", "llm").replace("$model", ".+"))
        for panel in dashboard["panels"]:
            queries[panel["title"]] = [target["expr"] for target in panel["targets"]]
        for variable in dashboard["templating"]["list"][1:]:
            queries[f"${variable['name']}"] = [variable["query"]]
    return queries
