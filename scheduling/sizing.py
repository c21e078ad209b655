"""How a node's pages are shared between its pool and its live states."""

from dataclasses import replace

from ..protocol.groups import pages_a_block, pages_a_snapshot
from .settings import SchedulerSettings

_LIVE_SHARE = 3  # live states take at most one page in this many
_DRAFTING_STREAMS = 4  # can draft even when every seat is taken


def with_state_slots(limits: SchedulerSettings) -> SchedulerSettings:
    """A slot for each seat, and spares for beams and drafts."""
    if not pages_a_snapshot(limits.groups):
        return limits
    drafts = min(limits.cheap_step_tokens, _DRAFTING_STREAMS * limits.speculative_tokens)
    return replace(limits, state_slots=limits.max_num_seqs + min(limits.max_num_seqs, 3) + drafts)


def within(limits: SchedulerSettings, pages: int) -> SchedulerSettings:
    """With as many blocks as fit, which may be none, and fewer seats if states are large."""
    limits = with_state_slots(limits)
    if snapshot := pages_a_snapshot(limits.groups):
        surplus = max(limits.state_slots - pages // _LIVE_SHARE // snapshot, 0)
        seats = max(limits.max_num_seqs - surplus, 1)
        limits = with_state_slots(replace(limits, max_num_seqs=seats))
        pages = (pages // snapshot - limits.state_slots - limits.idle_slots - 2) * snapshot
    return replace(limits, num_blocks=max(pages, 0) // pages_a_block(limits.groups))
