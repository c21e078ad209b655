"""Random requests and faults on a random fleet, all from one seed.

To repeat seed 7, or run many:  cd tests && python -m support.faults.simulation 7 [STOP]
Add `window`, `state` or both, for a model with such cache groups, and `drafter` for nodes with one.
"""

import asyncio
import sys
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

from batonkv.cache import states
from batonkv.common.errors import RequestError
from batonkv.protocol.generation import Request, Sampling
from batonkv.router.contract import Caller
from support.faults.rig import Rig, tenants_caller
from support.tags import TAG_VOCAB, random_groups

FAULTS = "crash", "drain", "freeze", "cut", "slow"
ROLES = {"p": "prefill", "d": "decode", "b": "both"}
# So that leases run out, and late writes land, while other requests are running.
SHORT_LEASES = {"lease_s": 1.5, "starved_lease_s": 0.3, "silence_s": 1.0}
PACED = {"stream_gap_s": 0.1, "cheap_step_tokens": 6}  # so that short prompts are cut, too


class Simulation:
    def __init__(self, seed, kinds=()):
        self.rig = Rig(seed, block_size=4, context=64, one_sided=seed % 4 > 0, **SHORT_LEASES)
        self.random, self.seen = self.rig.random, Counter()
        self._has_drafters, kinds = "drafter" in kinds, set(kinds) - {"drafter"}
        self.rig.groups = random_groups(self.random, kinds) if kinds else ()
        self._prompts = [self._tokens(self.random.randint(1, 30)) for _ in range(3)]
        self._weights = {"light": 1, "heavy": 3} if seed % 3 == 0 else {}
        self._wide = self._caller()

    async def run(self):
        random, rig = self.random, self.rig
        for role in random.choice(["pd", "pdd", "ppd", "bb", "bbb"]):
            self._boot(ROLES[role])
        for _ in range(random.choice([1, 1, 2])):
            policy, timeout_s = random.choice(["auto", "always", "always"]), random.uniform(0, 10)
            fleet = await rig.router(
                policy, queue_timeout_s=random.choice([None, timeout_s]), max_unread=12
            )
            # Expecting too little lets in more than fits, as a change in the traffic would.
            fleet.queue.admission.replies.tokens = random.choice([1, 256])
            if rig.seed % 5 == 1:
                fleet.process.start(fleet.rebalance())
        rig.lost_index_updates = 0.1
        rig.network.late_writes, rig.network.damaged_writes = random.choice([0, 0.1, 0.3]), 0.03
        clients = [self._client(random.choice(rig.routers)) for _ in range(random.randint(4, 12))]
        await asyncio.gather(*clients, *(self._fault() for _ in range(random.randint(0, 4))))
        self.seen.update({f"{group.kind} group" for group in rig.groups})
        for node in rig.lives:
            self.seen.update({f"fetch {k}": n for k, n in node.core.receiver.outcomes.items()})
            self.seen.update({f"by {k}": n for k, n in node.client.received_blocks.items()})
            self.seen["preemption"] += node.core.scheduler.preemptions
            if self.rig.groups:
                self.seen["tail fetched"] += node.core.scheduler.cache.counts.prompt["fetched"] > 0
                self.seen["tail found"] += node.core.scheduler.cache.counts.prompt["local"] > 0
            self.seen["accepted draft"] += node.core.scheduler.drafter.accepted
            if self._has_drafters:
                scheduler = node.core.scheduler
                self.seen[f"draft of a {scheduler.settings.drafter}"] += scheduler.drafter.accepted

    def _caller(self):
        if not self._weights:
            return Caller("id", None)
        name = self.random.choice(list(self._weights))
        self.seen["tenant"] += 1
        return tenants_caller(name, weight=self._weights[name], min_priority=-(name == "heavy"))

    def _tokens(self, count):
        return self.random.choices(range(TAG_VOCAB), k=count)

    def _boot(self, role, host=None):
        random = self.random
        self.rig.boot(
            role,
            random.choice([16, 16, 20, 40] + [6] * (role == "prefill")),
            host,
            tier_blocks=random.choice([0, 0, 12, 100]),
            overlap=random.random() < 0.7,
            grace_s=random.choice([1, 25]),
            max_num_seqs=random.choice([2, 16]),
            max_num_batched_tokens=random.choice([5, 16, 64]),
            enable_prefix_caching=random.random() < 0.9,
            **self._drafting(),
            **PACED if self.rig.seed % 7 < 3 else {},
        )

    def _drafting(self):
        if not self._has_drafters:
            return {"speculative_tokens": self.random.choice([0, 0, 4])}
        kind, context = self.random.choice(["small model", "head"]), self.random.choice([40, 64])
        return {"speculative_tokens": 4, "drafter": kind, "drafter_context": context}

    async def _client(self, fleet):
        random = self.random
        await asyncio.sleep(random.uniform(0, 4))
        prompt = random.choice(self._prompts) + self._tokens(random.choice([0, 1, 3, 12]))
        sampling = Sampling(
            max_tokens=random.choice([1, 5, 12, 40]),
            seed=random.randrange(2**64),
            n=random.choice([1, 1, 3]),
            stop_token_ids=frozenset([0] if random.random() < 0.2 else []),
        )
        request = Request(prompt=prompt, sampling=sampling, priority=random.choice([0, 0, -1, 1]))
        patience_s = random.uniform(0, 1) if random.random() < 0.25 else None
        caller = self._wide if random.random() < 0.3 else self._caller()
        self.seen["came to a queue"] += fleet.queue.admission.waiting > 0
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await self.rig.ask(fleet, request, 0.01, caller, random.choice([0, 0, 0, 1]))
                    self.seen["finished"] += 1
        except RequestError as error:
            if error.code == "overloaded" and fleet.settings.queue_timeout_s is not None:
                self.seen["waited too long"] += 1
                return
            assert error.code == "nodes_died" and self.seen["crash"] >= 2, error
            self.seen["failed after two deaths"] += 1

    async def _fault(self):
        random, network = self.random, self.rig.network
        await asyncio.sleep(random.uniform(0, 5))
        kind, node = random.choice(FAULTS), random.choice(list(self.rig.nodes.values()))
        process = node.process
        if process.dead or process.frozen or node.core.leaving:
            return
        self.seen[kind] += 1
        if kind == "cut":
            for end in random.sample(network.ends, min(3, len(network.ends))):
                end.close()
        elif kind == "slow":
            network.slow = True
            await asyncio.sleep(random.uniform(1, 4))
            network.slow = False
        elif kind == "freeze":
            process.frozen = True
            await asyncio.sleep(random.choice([0.5, 2, 6]))
            process.thaw()
        else:
            if kind == "drain":
                await process.start(node.drain())
            self.rig.crash(node)
            await asyncio.sleep(random.uniform(0, 2))
            self._boot(node.settings.role, process.host)


def simulate(seed, kinds=()):
    """Returns counts of what happened."""
    simulation = Simulation(seed, kinds)
    with patch.object(states, "SNAPSHOT_EVERY", 8):
        simulation.rig.play(simulation.run())
    return simulation.seen


if __name__ == "__main__":
    start, *stop = (int(word) for word in sys.argv[1:] if word.isdigit())
    kinds = [word for word in sys.argv[1:] if not word.isdigit()]
    seeds = range(start, *stop or [start + 1])
    seen = sum((simulate(seed, kinds) for seed in seeds), Counter())
    print(dict(sorted(seen.items())))
