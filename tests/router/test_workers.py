import asyncio
import threading

from batonkv.router.api.workers import Workers


def test_a_tenants_body_is_not_prepared_behind_anothers_whole_flood():
    workers, go_on, order = Workers(2**30), threading.Event(), []

    async def prepare(tenant):
        with workers.place() as place:
            place.hold(2**21)  # for the pool of one thread, whose order is certain
            await place.run(lambda: go_on.wait() and order.append(tenant), tenant)

    async def run():
        bodies = asyncio.gather(*map(prepare, ["loud"] * 50 + ["quiet"]))
        await asyncio.sleep(0)
        go_on.set()
        await bodies

    asyncio.run(run())
    assert order.index("quiet") == 1
