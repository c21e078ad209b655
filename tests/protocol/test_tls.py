import asyncio
import os
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import datetime

import pytest
import trustme
import uvloop
from cryptography.hazmat.primitives import serialization as pem

from batonkv.common.errors import StartupError
from batonkv.common.tls import Tls
from batonkv.protocol.connection import Connection
from batonkv.protocol.messages import Address
from support.certificates import files_of, issue, trusting


def mutual(folder):
    return Tls("--flag", folder / "tls.crt", folder / "tls.key", folder / "ca.crt")


@asynccontextmanager
async def listening(tls):
    """Yields a function that tells whether a caller with the right secret is let in."""

    async def greet(reader, writer):
        with suppress(OSError):
            await Connection(reader, writer).accept("boot", "secret")
        writer.close()

    async def admits(caller):
        try:
            (await Connection.open(Address(*address, "boot"), "secret", caller)).close()
        except OSError:
            return False
        return True

    async with await asyncio.start_server(greet, "127.0.0.1", 0, ssl=tls.listening) as server:
        address = server.sockets[0].getsockname()
        yield admits


def test_each_end_needs_the_signature_of_the_others_authority(tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    member, peer = (mutual(issue(tmp_path / name, ours)) for name in "ab")
    stranger = mutual(issue(tmp_path / "c", theirs, trusted=[ours, theirs]))
    nameless = mutual(tmp_path / "a")
    nameless.calling = trusting(ours)

    async def run():
        async with listening(member) as admits:
            assert await admits(peer)
            assert [await admits(each) for each in (stranger, nameless, None)] == [False] * 3
        async with listening(stranger) as admits:
            assert not await admits(member)

    uvloop.run(run())


def test_a_listener_follows_a_change_of_authority(tmp_path):
    old, new = trustme.CA(), trustme.CA().create_child_ca()
    tls = mutual(issue(tmp_path / "own", old))
    callers = [
        mutual(issue(tmp_path / str(i), each, [old, new])) for i, each in enumerate([old, new])
    ]

    async def run():
        async with listening(tls) as admits:
            for signer, trusted in (old, [old]), (old, [old, new]), (new, [new]):
                issue(tmp_path / "own", signer, trusted)
                tls.refresh()
                assert [await admits(c) for c in callers] == [old in trusted, new in trusted]

    uvloop.run(run())


def test_half_a_renewal_keeps_the_last_good_files_and_is_logged_once(tmp_path, caplog):
    tls, peer = mutual(issue(tmp_path, authority := trustme.CA())), mutual(tmp_path)
    (tmp_path / "tls.crt").write_bytes(files_of(authority)["tls.crt"])
    tls.refresh()
    tls.refresh()
    assert ["is not the key of" in message for message in caplog.messages] == [True]

    async def run():
        async with listening(tls) as admits:
            assert await admits(peer)

    uvloop.run(run())


def test_files_from_a_windows_editor_load(tmp_path):
    for name, data in files_of(trustme.CA()).items():
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n")
    assert mutual(tmp_path).calling.verify_mode == ssl.CERT_REQUIRED


def lock(key):
    locked = pem.load_pem_private_key(key.read_bytes(), None).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.BestAvailableEncryption(b"word")
    )
    key.write_bytes(locked)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda f: (f / "ca.crt").unlink(), "ca.crt: No such file"),
        (lambda f: (f / "ca.crt").write_text(""), "ca.crt has no certificate"),
        (lambda f: (f / "tls.crt").write_text("junk"), "expected a certificate in"),
        (lambda f: (f / "tls.key").unlink() or os.mkfifo(f / "tls.key"), "not a regular file"),
        (lambda f: lock(f / "tls.key"), "has a password"),
        (lambda f: issue(f, trusted=[trustme.CA()]), "unable to get local issuer"),
        (lambda f: issue(f, not_after=datetime(2001, 1, 1)), "has expired"),
    ],
)
def test_files_that_cannot_work_stop_a_start_with_the_cause(tmp_path, spoil, said):
    spoil(issue(tmp_path))
    with pytest.raises(StartupError, match=f"--flag: .*{said}"):
        mutual(tmp_path)
