"""A prefill job's life: queued, offering blocks as its chunks finish, released. No clock or I/O."""

from dataclasses import dataclass

from ..kvtransfer.holder import Holder, PinnedPrefix
from ..kvtransfer.receiver import Receiver
from ..protocol.hashing import prefix_names, root_hash
from ..protocol.images import as_seen_by
from ..protocol.messages import Prefill, Source
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence, State


@dataclass
class Job:
    sequence: Sequence
    pin: PinnedPrefix


class PrefillRole:
    def __init__(self, scheduler: Scheduler, holder: Holder, receiver: Receiver) -> None:
        self.jobs: dict[str, Job] = {}
        self._scheduler, self._holder, self._receiver = scheduler, holder, receiver
        self._block_size = scheduler.settings.block_size

    def submit(self, job: Prefill, source: Source | None, now: float, *, has_room: bool) -> None:
        cache = self._scheduler.cache
        if not (tokens := job.tokens[: cache.tails.handed_over(len(job.tokens))]):
            return  # too few for a snapshot, so no one will come for them
        root, size = root_hash(job.cache_salt, job.adapter), self._block_size
        images = as_seen_by(self._scheduler.settings.tower, job.cache_salt, job.images)
        names = prefix_names(root, tokens, size, images)
        pin = self._holder.open(job.key, names[-1], now)
        pin.keeps = job.keeps
        has_room &= not self._scheduler.images.problem(images)
        if not has_room or len(job.tokens) >= self._scheduler.settings.context_tokens:
            self._holder.extend(pin, [], 0, now, final=True)  # the decode node will compute it
            return
        sequence = Sequence(tokens, len(tokens), root, job.priority, job.adapter, images=images)
        sequence.adapter_name, sequence.shared_tokens = job.adapter_name, job.shared_tokens
        sequence.inherit_hashes(names[: len(tokens) // size])
        self.jobs[job.key] = Job(sequence, pin)
        self._receiver.schedule(sequence, source, now)

    def cancel(self, key: str) -> None:
        self._holder.cancel(key)
        if job := self.jobs.pop(key, None):
            self._scheduler.remove(job.sequence)

    def update(self, now: float) -> None:
        """Offer the blocks that have been finished since the last call."""
        for key, job in list(self.jobs.items()):
            sequence, pin = job.sequence, job.pin
            done = sequence.computed == len(sequence.tokens)
            # Rather than keep a receiver waiting on a second try, let it compute the rest.
            over = done or sequence.preemptions > 0 or pin.ended
            if over or sequence.state in (State.LOADING, State.RUNNING):
                ready = len(sequence.blocks) if done else sequence.computed // self._block_size
                blocks = sequence.blocks[len(pin.blocks) : ready]
                tail = self._scheduler.cache.tail(sequence) if done else ()
                self._holder.extend(pin, blocks, sequence.cached_tokens, now, final=over, tail=tail)
            if over:
                self._scheduler.remove(sequence)
                del self.jobs[key]

    def give_up_past(self, tokens: int) -> None:
        """End the queued jobs that need room for more than `tokens`."""
        for key, job in list(self.jobs.items()):
            if job.sequence.state is State.WAITING and len(job.sequence.tokens) > tokens:
                self.cancel(key)
