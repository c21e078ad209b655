from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..protocol.groups import Groups, pages_a_block, pages_a_snapshot, pages_to_admit


@dataclass(frozen=True)
class SchedulerSettings:
    num_blocks: int  # of tokens that the pool has room for, even if no window passes them
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool = True
    speculative_tokens: int = 0  # the most drafts for one sequence in one step
    cheap_step_tokens: int = 24  # up to here a step mostly reads weights, so drafts cost little
    adapter_slots: int = 0  # for adapters that come on demand
    tower: str = ""  # the digest of the model's vision tower, if it takes images
    whole_images: bool = False  # an image's tokens attend both ways, so they share a chunk
    stages: int = 1  # of a pipeline, each of which needs a step to work on
    idle_slots: int = 0  # past `state_slots`, for the state that a replica's empty step leaves
    groups: Groups = ()
    state_slots: int = 0  # for live states, if a group has any
    drafter: Literal["ngram", "small model", "head"] = "ngram"
    drafter_context: int = 0  # the longest sequence that one with weights can read

    @property
    def num_pages(self) -> int:
        return self.num_blocks * pages_a_block(self.groups) + 2 * pages_a_snapshot(self.groups)

    @property
    def first_slot(self) -> int:
        """Slots are runs of pages, as long as a snapshot. Those in use lie past the pool's end."""
        return -(-self.num_pages // pages_a_snapshot(self.groups))

    @property
    def arena_pages(self) -> int:
        if not self.state_slots:
            return self.num_pages
        return (self.first_slot + self.state_slots + self.idle_slots) * pages_a_snapshot(
            self.groups
        )

    @property
    def chunk_blocks(self) -> int:
        return self.blocks_for(self.max_num_batched_tokens)

    @cached_property
    def context_tokens(self) -> int:
        """The longest sequence that can ever fit. Its last token needs no KV."""
        return min(self.max_model_len, self.tokens_in(self.num_pages) + 1)

    def tokens_in(self, pages: int) -> int:
        """The longest prompt that so many pages can take."""

        def needs(blocks: int) -> int:
            return pages_to_admit(self.groups, blocks, self.chunk_blocks)

        return bisect_right(range(1, pages + 1), pages, key=needs) * self.block_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
