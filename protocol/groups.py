"""A model's cache groups: layers whose state has one lifetime. All take pages from one pool.

The first group keeps every token, in one page a block. It is never listed: `Groups` are the others.
"""

from msgspec import Struct

EVERY_BLOCK = 2**30  # as a reach


class Group(Struct, frozen=True):
    kind: str  # full, window or state
    pages: int  # for one block of tokens, or for one snapshot of a state
    reach: int  # resuming needs the pages of this many blocks, the last ones

    def most_blocks(self, chunk_blocks: int) -> int:
        """That a sequence reserves: a window and a chunk, or a window and one to fetch."""
        return self.reach + 1 + max(chunk_blocks, self.reach)


Groups = tuple[Group, ...]


def pages_a_block(groups: Groups) -> int:
    """For tokens that no window has passed."""
    return 1 + sum(group.pages for group in groups if group.kind != "state")


def as_blocks(groups: Groups, pages: int) -> int:
    """In the unit of `--num-blocks`, which routers count in."""
    return -(-pages // pages_a_block(groups))


def pages_a_snapshot(groups: Groups) -> int:
    return sum(group.pages for group in groups if group.kind == "state")


def pages_to_run(groups: Groups, blocks: int) -> int:
    """What a stream of that many blocks holds."""
    paged = (group for group in groups if group.kind != "state")
    return blocks + sum(group.pages * min(blocks, group.reach + 2) for group in paged)


def pages_to_admit(groups: Groups, blocks: int, chunk_blocks: int) -> int:
    """The most that a prompt of that many blocks holds, with a snapshot to read and one to take."""
    paged = (group for group in groups if group.kind != "state")
    held = sum(group.pages * min(blocks, group.most_blocks(chunk_blocks)) for group in paged)
    return blocks + held + 2 * pages_a_snapshot(groups)
