"""A release that runs with HTTPS in front and mutual TLS inside."""

from contextlib import ExitStack

import httpx
import pytest
import trustme

from support.certificates import files_of
from support.k8s.control_plane import PATIENCE_S, render
from support.k8s.hub import MODEL, TOKEN, Hub
from support.k8s.kubelet import TOLERATION, Kubelet
from support.k8s.prometheus import prometheus
from support.k8s.release import Release
from support.models import assert_greedy, ids


@pytest.mark.timeout(900)
def test_pods_pass_their_probes_hand_off_kv_and_are_scraped(plane, tiny_model, tmp_path):
    api = plane.namespace()
    files = {name: data.decode() for name, data in files_of(trustme.CA()).items()}
    api.create("secrets", "keys", stringData=files | {"token": TOKEN})
    with ExitStack() as stack:
        hub = stack.enter_context(Hub(main=tiny_model))
        kubelet = Kubelet(plane, api, tmp_path).start(gpus=2)
        stack.callback(kubelet.close)
        pods = {
            "tolerations": [TOLERATION],
            "extraEnv": [{"name": "HF_ENDPOINT", "value": hub.url}],
        }
        secret = {"existingSecret": "keys"}
        values = {
            "model": {"name": MODEL, "dtype": "float32", "token": secret},
            "modelCache": {"downloadSize": ""},  # the stand-in's machine has no disk to request
            "tls": secret,
            "clusterTls": secret,
            "disaggregate": "always",
            "redis": {"enabled": False},
            "router": pods | {"replicas": 1, "extraArgs": ["--node-timeout=60"]},
            "nodes": pods | {"extraArgs": ["--device=cpu", "--threads=1", "--num-blocks=32"]},
            "probes": {"periodSeconds": 1, "timeoutSeconds": 30},
        }
        release = Release(plane, api, kubelet, values)
        release.upgrade()
        release.wait(lambda: sum(p.ready for p in release.pods("router", "prefill", "decode")) == 3)
        url = release.url.replace("http:", "https:")
        http = stack.enter_context(httpx.Client(base_url=url, verify=False, trust_env=False))
        release.wait(lambda: [n["tls"] for n in http.get("/cluster").json()["nodes"]] == [True] * 2)
        body = {"prompt": ids(50), "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        reply = http.post("/v1/completions", json=body, timeout=PATIENCE_S).json()
        assert_greedy(tiny_model, ids(50), reply["choices"][0]["token_ids"])
        assert release.pods("decode")[0].server.prompt_tokens("fetched") == 49
        assert "Succeeded" in release.helm("test", "llm", f"--timeout={PATIENCE_S}s").stdout

        monitoring = {
            "podMonitor": {"enabled": True, "interval": "1s"},
            "alerts": {"enabled": True},
        }
        objects = render(values | {"monitoring": monitoring}, namespace=api.namespace)
        monitor, rules = (objects[kind, "llm-batonkv"] for kind in ("PodMonitor", "PrometheusRule"))
        with prometheus(tmp_path, plane.kubeconfig, monitor, rules) as server:
            everyone = {"router": 1, "prefill": 1, "decode": 1}
            release.wait(lambda: server.values("up", "component") == everyone)
