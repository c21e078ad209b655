"""HTTP from one of our processes to another."""

import ssl
from typing import Any

import httpx


def peer_client(
    timeout_s: float, *, base_url: str = "", headers: dict[str, str] | None = None, **options: Any
) -> httpx.AsyncClient:
    """`options` are the transport's."""
    # Peers speak plain HTTP, and the public authorities take 50 ms to load: trust none.
    options.setdefault("verify", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    # A proxy that is set for the model's download must not see traffic between our processes.
    transport = PeerTransport(trust_env=False, **options)
    return httpx.AsyncClient(
        base_url=base_url, headers=headers, transport=transport, timeout=timeout_s, trust_env=False
    )


class PeerTransport(httpx.AsyncHTTPTransport):
    """A peer that dies, at whatever moment, is an `httpx.HTTPError`."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except AttributeError as error:  # anyio's, on uvloop, if the peer dies just as it accepts
            raise httpx.ReadError("the connection was reset") from error
