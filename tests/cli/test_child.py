import asyncio
import os
import signal
import socket
import sys

from batonkv.cli.supervisor.child import Child


def test_a_child_that_is_signalled_as_it_exits_keeps_its_status_and_logs_nothing(
    monkeypatch, caplog
):
    monkeypatch.setattr(sys, "executable", "false")

    async def status(listener):
        child = Child("node", ["decode"], os.environ, listener)
        running = asyncio.create_task(child.run())
        while not running.done():
            child.signal(signal.SIGCONT)
            await asyncio.sleep(0)
        return running.result()[0]

    with socket.socket() as listener:
        assert {asyncio.run(status(listener)) for _ in range(30)} == {1}
    assert not caplog.records
