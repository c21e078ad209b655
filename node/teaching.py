"""Sending the model's small files to a router that does not have them."""

import asyncio
from collections.abc import Callable

from ..protocol.bundle import Bundle
from ..protocol.connection import Connection, Refusal


async def teach(connection: Connection, pack: Callable[[], Bundle] | None, secret: str) -> None:
    def signed() -> Bundle:
        if not pack:
            raise OSError("it has none")
        return pack().signed(secret)

    try:
        if not connection.send_if_it_fits(await asyncio.to_thread(signed)):
            raise OSError("they are too large; name the model on the router's command line")
    except OSError as error:
        connection.send(Refusal(f"it cannot send its model's files: {error}"))
