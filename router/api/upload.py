"""A request's bytes, within limits of size and time."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable

from starlette.requests import ClientDisconnect, Request

from ...common.errors import RequestError

MAX_BODY_BYTES = 16 << 20
_SLOWEST_BYTES_PER_S = 4 << 10
_ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
_EITHER_HEADER = zlib.MAX_WBITS | 32
_INFLATED_AT_ONCE = 256 << 10


async def read_body(
    request: Request, max_bytes: int, patience_s: float, hold: Callable[[int], None]
) -> bytearray:
    """`hold` is told the size so far, and may refuse it."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    chunks = _arriving(request, max_bytes, patience_s)
    encoding = ", ".join(request.headers.getlist("content-encoding")).lower()
    if encoding in _ZLIB_ENCODINGS:
        chunks = _inflated(chunks, encoding)
    elif encoding not in ("", "identity"):
        problem = f"Content-Encoding: {encoding} is not supported; gzip and deflate are"
        raise RequestError(problem, status=415)
    data = bytearray()
    async for chunk in chunks:
        if len(data) + len(chunk) > max_bytes:
            raise _too_large(max_bytes)
        hold(len(data) + len(chunk))
        data += chunk
    return data


async def _arriving(request: Request, max_bytes: int, patience_s: float) -> AsyncIterator[bytes]:
    """Waiting uses up patience, and bytes restore it, so a trickle runs out as silence does."""
    chunks, clock = request.stream(), asyncio.get_running_loop().time
    deadline, size = clock() + patience_s, 0
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks)
        except ClientDisconnect:
            raise RequestError("the client hung up", status=499) from None
        except TimeoutError:
            raise RequestError("the body came too slowly", status=408) from None
        if not chunk:
            await chunks.aclose()
            return
        if (size := size + len(chunk)) > max_bytes:
            raise _too_large(max_bytes)
        deadline = min(deadline + len(chunk) / _SLOWEST_BYTES_PER_S, clock() + patience_s)
        yield chunk


async def _inflated(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_EITHER_HEADER)
    try:
        async for chunk in chunks:
            while chunk:
                yield inflater.decompress(chunk, _INFLATED_AT_ONCE)
                chunk = inflater.unconsumed_tail
                if inflater.unused_data:
                    raise zlib.error("more follows its end")
                await asyncio.sleep(0)
        yield inflater.flush()
        if not inflater.eof:
            raise zlib.error("it ends early")
    except zlib.error as error:
        raise RequestError(f"the body is not valid {encoding}: {error}") from None


def _too_large(max_bytes: int) -> RequestError:
    return RequestError(f"the body is larger than {max_bytes} bytes", status=413)
