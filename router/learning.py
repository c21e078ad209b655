"""Opening a model from the bundle that one of its nodes sends."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from ..checkpoint.fingerprint import tokenizer_digest
from ..common.errors import ProtocolError, StartupError
from ..common.tls import Tls
from ..protocol.bundle import Bundle, WantBundle
from ..protocol.cluster import ModelCard
from ..protocol.connection import SECRET_VARIABLE, Connection, Refusal
from ..protocol.messages import Address
from .served import ServedModel

log = logging.getLogger(__name__)

_FETCH_TIMEOUT_S = 60.0
_RETRY_S = 30.0  # a bundle that did not open is unlikely to, and each try costs seconds

# Takes a model's card, its bundle's flags, and the folder that has its files.
OpenBundle = Callable[[ModelCard, list[str], Path], ServedModel]


class Learner:
    def __init__(self, secret: str, tls: Tls | None, open_bundle: OpenBundle) -> None:
        self._secret, self._tls, self._open_bundle = secret, tls, open_bundle
        self._failures: dict[str, tuple[float, str]] = {}  # when and why, by digest

    async def learn(
        self, address: Address, card: ModelCard, tokenizer: str
    ) -> tuple[ServedModel, TemporaryDirectory[str]]:
        """Every failure is an `OSError`. The files last as long as the folder is kept."""
        now = time.monotonic()
        self._failures = {
            key: was for key, was in self._failures.items() if now < was[0] + _RETRY_S
        }
        if card.digest not in self._failures:
            bundle = await self._fetch(address)
            try:
                return await asyncio.to_thread(self._open, card, bundle, tokenizer)
            except Exception as error:  # one model's files must not end the others' router
                if not isinstance(error, StartupError | OSError):
                    log.exception("opening %r failed", card.name)
                self._failures[card.digest] = time.monotonic(), str(error)
        problem = self._failures[card.digest][1]
        raise ProtocolError(f"cannot open its model {card.name!r}: {problem}")

    async def _fetch(self, address: Address) -> Bundle:
        with closing(await Connection.open(address, self._secret, self._tls)) as connection:
            connection.send(WantBundle())
            async with asyncio.timeout(_FETCH_TIMEOUT_S):
                answer: Bundle | Refusal = await connection.receive(Bundle | Refusal)
        if isinstance(answer, Refusal):
            raise ProtocolError(answer.reason)
        return answer

    def _open(
        self, card: ModelCard, bundle: Bundle, tokenizer: str
    ) -> tuple[ServedModel, TemporaryDirectory[str]]:
        if not bundle.is_signed(self._secret):
            raise StartupError(f"its files are not signed with {SECRET_VARIABLE}")
        folder = TemporaryDirectory(prefix="batonkv-model-")
        root = Path(folder.name).resolve()
        try:
            for name, content in bundle.files.items():
                if not (path := (root / name).resolve()).is_relative_to(root):
                    raise StartupError(f"its file {name!r} is outside its folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            model = self._open_bundle(card, bundle.flags, root)
            if tokenizer_digest(model.checkpoint.tokenizer_folder) != tokenizer:
                raise StartupError("its tokenizer's files have changed since its node started")
            return model, folder
        except Exception:
            folder.cleanup()
            raise
