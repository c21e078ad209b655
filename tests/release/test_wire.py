"""Processes of today and of an earlier release understand each other's bytes."""

import msgspec
import pytest

from support.release import wire
from support.release.records import RELEASES, read

MESSAGES = [(release, name) for release in RELEASES for name in read(release, "wire")]


@pytest.mark.parametrize("release", RELEASES)
def test_blocks_keep_their_names(release):
    then = read(release, "names")
    assert {case: wire.names()[case] for case in then} == then


@pytest.mark.parametrize(("release", "name"), MESSAGES)
def test_a_released_message_is_read_and_written_as_it_was(release, name):
    if name == "nixl endpoint":
        pytest.importorskip("nixl")
    transport, _, endpoint = name.partition(" ")
    kind = wire.endpoint_kind(transport) if endpoint else wire.kinds()[name]
    for data, meant in read(release, "wire")[name].items():
        message = msgspec.msgpack.decode(bytes.fromhex(data), type=kind)
        assert wire.cut_to(wire.spelled_out(message), meant) == meant

        sent = msgspec.msgpack.decode(bytes.fromhex(data))
        again = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
        assert wire.cut_to(again, sent) == sent
