"""Log lines, as text or JSON. Whatever a message holds, it stays on its own line."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


def one_line(text: str) -> str:
    return text.translate(_CONTROLS)


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields, message = getattr(record, "fields", {}), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            head = {"time": time, "level": record.levelname, "process": self._process}
            return json.dumps(
                head | {"message": message} | fields | ({"trace": trace} if trace else {})
            )
        words = [self.formatTime(record, "%H:%M:%S"), record.levelname, f"[{self._process}]"]
        words.append(one_line(message))
        for name, value in fields.items():
            if value not in (None, []):
                words.append(f"{name}={json.dumps(value, separators=(',', ':'))}")
        return " ".join(words) + (f"\n{trace}" if trace else "")


class LogRelay:
    """A child's log on its way to ours, so that it can wait while we are in mid-line."""

    def __init__(self) -> None:
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self._unwritten, self._held = b"", False

    def pass_on(self) -> None:
        with suppress(BlockingIOError):
            self._unwritten += os.read(self.source, 2**20)
        if not self._held:
            lines, self._unwritten = self._unwritten, b""
            with suppress(OSError):  # the terminal is gone
                sys.stderr.buffer.write(lines)
                sys.stderr.buffer.flush()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._held = True
        try:
            yield
        finally:
            self._held = False
            self.pass_on()


def configure_logging(process: str, level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("batonkv").setLevel(level.upper())


def print_error(message: str) -> None:
    print("error:", " ".join(message.split()), file=sys.stderr)
