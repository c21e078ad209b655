"""Certificates in files, which may be renewed under a running process."""

import logging
import ssl
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .errors import StartupError

log = logging.getLogger(__name__)

_REREAD_S = 1.0


class Tls:
    """The last good contents of the files. With an authority, both ends must show its signature."""

    def __init__(
        self, flag: str, certificate: Path, key: Path, authority: Path | None = None
    ) -> None:
        self._flag, self._problem = flag, ""
        self._certificate, self._key, self._authority = certificate, key, authority
        try:
            self._take(self._read())
        except ValueError as error:
            raise StartupError(f"{flag}: {error}") from None
        # A listener keeps one context for life, so that one passes each caller on to the newest.
        self.listening = self._server
        self.listening.sni_callback = self._pass_on

    def follow_renewals(self) -> "Tls":
        threading.Thread(target=self._refresh_for_ever, name="tls", daemon=True).start()
        return self

    def refresh(self) -> None:
        """It goes by contents: Kubernetes swaps a link, and a rewrite can keep the time stamp."""
        try:
            if (contents := self._read()) != self._contents:
                self._take(contents)
                log.info("%s: took up the renewed files", self._flag)
            self._problem = ""
        except ValueError as error:
            if str(error) != self._problem:
                log.error("%s: keeping the last good certificate: %s", self._flag, error)
            self._problem = str(error)

    def _refresh_for_ever(self) -> NoReturn:
        while True:
            time.sleep(_REREAD_S)
            self.refresh()

    def _pass_on(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._server

    def _read(self) -> list[bytes]:
        contents = []
        for path in filter(None, (self._certificate, self._key, self._authority)):
            try:
                if path.exists() and not path.is_file():
                    raise ValueError(f"{path} is not a regular file")  # a pipe is read only once
                contents.append(path.read_bytes())
            except OSError as error:
                raise ValueError(f"{path}: {error.strerror}") from None
        return contents

    def _take(self, contents: list[bytes]) -> None:
        server = self._context(ssl.PROTOCOL_TLS_SERVER)
        client = self._context(ssl.PROTOCOL_TLS_CLIENT)
        if self._authority:
            server.num_tickets = 0  # a resumed session would outlast its authority
            try:
                _shake_hands(server, client)
            except ssl.SSLCertVerificationError as error:
                raise ValueError(
                    f"peers would refuse {self._certificate}: {error.verify_message}. It must be "
                    f"current, signed by {self._authority}, and good for servers and for clients"
                ) from None
            except ssl.SSLError as error:
                raise ValueError(f"peers would refuse {self._certificate}: {error}") from None
        self._contents, self._server, self.calling = contents, server, client

    def _context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        try:
            context.load_cert_chain(self._certificate, self._key, self._refuse_password)
        except OSError as error:
            if "MISMATCH" in str(error) or "NO_CERTIFICATE_ASSIGNED" in str(error):
                raise ValueError(f"{self._key} is not the key of {self._certificate}") from None
            wanted = f"a certificate in {self._certificate} and its key in {self._key}, as PEM"
            raise ValueError(f"expected {wanted}: {error}") from None
        if self._authority:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            # Pods are called by addresses that no certificate can list beforehand.
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it need not be a root
            try:
                context.load_verify_locations(self._authority)
            except OSError:
                raise ValueError(f"{self._authority} has no certificate in PEM") from None
        return context

    def _refuse_password(self) -> NoReturn:
        """Or OpenSSL would wait for one on the terminal."""
        raise ValueError(f"{self._key} has a password; give the key without one")


def _shake_hands(server: ssl.SSLContext, client: ssl.SSLContext) -> None:
    """With ourselves, in memory."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:  # two rounds, or three if the server asks for another kind of key
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
