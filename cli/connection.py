"""An HTTP connection with the limits that uvicorn lacks: on headers, and on uploads at shutdown."""

import asyncio
import socket
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HttpConnection(HttpToolsProtocol):
    header_s = 30.0
    max_header_bytes = 1 << 20
    last_upload_s = 3.0

    _closing: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # while headers are coming

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_in(self.header_s)

    def data_received(self, data: bytes) -> None:
        # Any byte stops uvicorn's idle timer, even one of a body that was refused.
        if self.cycle and self.cycle.response_complete:
            self._close_in(self.header_s)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > self.max_header_bytes and not self.transport.is_closing():
            self.send_400_response(f"the headers are larger than {self.max_header_bytes} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stay_open()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._stay_open()
        super().on_message_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if self.cycle and self.cycle.more_body:
            self._close_in(self.last_upload_s)
        if self.scheme == "https":
            self._stop_reading_once_closed()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stay_open()
        super().connection_lost(exc)

    def _stop_reading_once_closed(self) -> None:
        """Closing TLS waits 30 s for the client to close too, which an idle one never does."""
        if self not in self.connections:
            return
        if not self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.loop.call_later(0.1, self._stop_reading_once_closed)
        elif beneath := self.transport.get_extra_info("socket"):
            with suppress(OSError), beneath.dup() as same:  # uvloop's own has no `shutdown`
                same.shutdown(socket.SHUT_RD)

    def _close_in(self, seconds: float) -> None:
        self._closing = self._closing or self.loop.call_later(seconds, self.transport.close)

    def _stay_open(self) -> None:
        if self._closing:
            self._closing.cancel()
        self._closing = None
