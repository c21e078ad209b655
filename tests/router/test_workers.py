import asyncio
import threading
from contextlib import ExitStack, suppress

from batonkv.common.errors import RequestError
from batonkv.router.api.workers import Workers


def test_a_tenants_body_is_not_prepared_behind_anothers_whole_flood():
    workers, go_on, order = Workers(2**30), threading.Event(), []

    async def prepare(tenant):
        with workers.place(tenant) as place:
            place.hold(2**21)  # for the pool of one thread, whose order is certain
            await place.run(lambda: go_on.wait() and order.append(tenant))

    async def run():
        bodies = asyncio.gather(*map(prepare, ["loud"] * 50 + ["quiet"]))
        await asyncio.sleep(0)
        go_on.set()
        await bodies

    asyncio.run(run())
    assert order.index("quiet") == 1


def test_a_tenants_bodies_leave_room_for_anothers():
    def bodies_held(tenant):
        held = 0
        with suppress(RequestError):
            while held < 99:
                places.enter_context(workers.place(tenant)).hold(2**20)
                held += 1
        return held

    workers = Workers(16 * 2**20)
    for tenants, expected in ("abc", [8, 4, 2]), ([""], [16]), ("a", [8]):
        with ExitStack() as places:
            assert list(map(bodies_held, tenants)) == expected
