"""What a router asks of Kubernetes: which pods are ready nodes, and a secret for them to share."""

import asyncio
import base64
import logging
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgspec
from kubernetes.aio import client, config

from ..common.errors import StartupError
from ..common.sockets import http_url

log = logging.getLogger(__name__)

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PORT_NAME = "http"
_WATCH_S = 60  # then pods are listed afresh, so a connection that died silently costs no more
_REPLY_S = 15.0
_RETRY_S = 1.0
_LONGEST_WAIT_S = 300.0  # whatever the server asks for; new pods go unused meanwhile


# The client's own models take milliseconds a pod, on the loop that streams tokens.
class _Part(msgspec.Struct, rename="camel"):
    pass


class _Metadata(_Part):
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None


class _Port(_Part):
    container_port: int
    name: str = ""


class _Container(_Part):
    ports: list[_Port] = []


class _Spec(_Part):
    containers: list[_Container]


class _Condition(_Part):
    type: str
    status: str


class _Status(_Part):
    pod_ip: str = msgspec.field(default="", name="podIP")
    conditions: list[_Condition] = []


class _Pod(_Part):
    metadata: _Metadata
    spec: _Spec
    status: _Status

    def url(self) -> str | None:
        """None unless the pod should get work."""
        ready = _Condition("Ready", "True") in self.status.conditions
        if not ready or not self.status.pod_ip or self.metadata.deletion_timestamp:
            return None
        ports = (port for container in self.spec.containers for port in container.ports)
        number = next((port.container_port for port in ports if port.name == _PORT_NAME), 8000)
        return http_url(self.status.pod_ip, number)


class _PodList(_Part):
    metadata: _Metadata
    items: list[_Pod]


class _Event(_Part):
    type: str
    object: msgspec.Raw


class _Secret(_Part):
    metadata: _Metadata
    data: dict[str, str] = {}


class _Details(_Part):
    retry_after_seconds: int = 0


class _Refusal(_Part):
    """The body of a reply that failed, or the last event of a watch that did."""

    code: int = 0
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class _RefusedError(Exception):
    def __init__(self, refusal: _Refusal) -> None:
        super().__init__(f"the API server answers {refusal.code}: {refusal.message}")
        self.status = refusal.code
        self.wait_s = min(max(refusal.details.retry_after_seconds, _RETRY_S), _LONGEST_WAIT_S)


_FAILURES = (_RefusedError, aiohttp.ClientError, OSError, msgspec.DecodeError)


@dataclass(frozen=True)
class KubernetesDiscovery:
    """The ready pods that match a label selector. While the API server is down, the last stand."""

    selector: str
    namespace: str | None = None

    async def watch(self) -> AsyncIterator[frozenset[str]]:
        known: frozenset[str] | None = None
        failing = False
        async with _connect() as api:
            while True:
                wait_s = _RETRY_S
                try:
                    async for urls in self._follow(api):
                        if failing:
                            log.info("the API server answers again")
                        failing = False
                        if urls != known:
                            yield (known := urls)
                except _FAILURES as error:
                    problem = f"cannot watch the pods {self.selector}: {_describe(error)}"
                    if isinstance(error, _RefusedError):
                        if error.status in (400, 401, 403) and known is None:
                            raise StartupError(problem) from None
                        wait_s = error.wait_s
                    if not failing:
                        log.warning("%s; going on with %d known nodes", problem, len(known or ()))
                    failing = True
                await asyncio.sleep(wait_s)

    async def _follow(self, api: client.CoreV1Api) -> AsyncIterator[frozenset[str]]:
        """List the pods, then follow their changes until the watch ends or expires."""
        ask, namespace = api.list_namespaced_pod_without_preload_content, _namespace(self.namespace)
        reply = await ask(namespace, label_selector=self.selector, _request_timeout=_REPLY_S)
        listed = msgspec.json.decode(await _body(reply), type=_PodList)
        # By pod, not by address: a new pod can take one before the old pod's deletion is heard of.
        urls = {pod.metadata.uid: pod.url() for pod in listed.items}
        yield frozenset(filter(None, urls.values()))

        async with await ask(
            namespace,
            label_selector=self.selector,
            watch=True,
            resource_version=listed.metadata.resource_version,
            timeout_seconds=_WATCH_S,
            _request_timeout=_WATCH_S + _REPLY_S,
        ) as reply:
            if not reply.ok:
                raise await _refused(reply)
            async for line in reply.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    refusal = msgspec.json.decode(event.object, type=_Refusal)
                    if refusal.code != 410:  # the listed version has been compacted away
                        raise _RefusedError(refusal)
                    log.info("the watch has expired, so the pods are listed again")
                    return
                pod = msgspec.json.decode(event.object, type=_Pod)
                urls[pod.metadata.uid] = None if event.type == "DELETED" else pod.url()
                yield frozenset(filter(None, urls.values()))


async def fill_secret(name: str, keys: Sequence[str], namespace: str | None = None) -> None:
    """Give a random value to each key that the Secret lacks. Of rival callers, one wins."""
    namespace = _namespace(namespace)
    try:
        async with _connect() as api:
            while True:
                try:
                    return await _fill_once(api, name, keys, namespace)
                except _RefusedError as error:
                    if error.status == 429:
                        await asyncio.sleep(error.wait_s)
                    elif error.status != 409:  # a rival came first
                        raise
    except _FAILURES as error:
        raise StartupError(f"cannot fill the Secret {name}: {_describe(error)}") from None


async def _fill_once(api: client.CoreV1Api, name: str, keys: Sequence[str], namespace: str) -> None:
    reply = await api.read_namespaced_secret_without_preload_content(
        name, namespace, _request_timeout=_REPLY_S
    )
    secret = msgspec.json.decode(await _body(reply), type=_Secret)
    if missing := [key for key in keys if not secret.data.get(key)]:
        patch = {
            "metadata": {"resourceVersion": secret.metadata.resource_version},
            "data": {key: _random_value() for key in missing},
        }
        reply = await api.patch_namespaced_secret_without_preload_content(
            name, namespace, patch, field_manager="batonkv", _request_timeout=_REPLY_S
        )
        await _body(reply)


@asynccontextmanager
async def _connect() -> AsyncIterator[client.CoreV1Api]:
    """With the pod's service account. Outside a pod, or if KUBECONFIG is set, with a kubeconfig."""
    settings = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(settings)
        else:
            file = os.environ.get("KUBECONFIG")
            await config.load_kube_config(file, client_configuration=settings)
    except (config.ConfigException, OSError) as error:
        raise StartupError(f"found no way to reach Kubernetes: {error}") from None
    # A proxy that is set for the model's download cannot reach the API server.
    settings.client_session_kwargs = {"trust_env": False}
    async with client.ApiClient(settings) as connection:
        yield client.CoreV1Api(connection)


def _namespace(given: str | None) -> str:
    return given or (_OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default")


async def _body(reply: aiohttp.ClientResponse) -> bytes:
    if not reply.ok:
        raise await _refused(reply)
    return await reply.read()


async def _refused(reply: aiohttp.ClientResponse) -> _RefusedError:
    body = await reply.read()
    try:
        refusal = msgspec.json.decode(body, type=_Refusal)
    except msgspec.DecodeError:  # as when the server sheds load
        refusal = _Refusal(message=body[:200].decode(errors="replace").strip())
    refusal.code = reply.status
    with suppress(KeyError, ValueError):
        refusal.details.retry_after_seconds = int(reply.headers["retry-after"])
    return _RefusedError(refusal)


def _random_value() -> str:
    return base64.b64encode(secrets.token_hex(32).encode()).decode()


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
