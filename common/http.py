"""HTTP from one of our processes to another."""

import httpx


class PeerTransport(httpx.AsyncHTTPTransport):
    """A peer that dies, at whatever moment, is an `httpx.HTTPError`."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except AttributeError as error:  # anyio's, on uvloop, if the peer dies just as it accepts
            raise httpx.ConnectError("the connection was reset") from error
