"""What a node says about itself."""

from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from .groups import Groups

Role = Literal["prefill", "decode", "both"]

# What a node understands beyond release 0.1. An older node drops a field that it does not know,
# which can mean a wrong answer, so whatever is newer goes only to nodes that list it.
FEATURES: tuple[str, ...] = ("waited", "bad_words", "roles")
LORA_DIR = "lora_dir"  # the feature of a node that loads adapters on demand


class Fingerprint(Struct, frozen=True):
    """All that decides the bytes of a block. Nodes that differ here never exchange any."""

    config: str
    tokenizer: str
    weights: str
    dtype: str
    block_size: int
    kv_layout: str

    def digest(self) -> str:
        return sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def differences(self, other: "Fingerprint") -> str:
        """Empty when there are none."""
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return ", ".join(
            f"{part} ({ours[part]!r} against {theirs[part]!r})"
            for part in ours
            if ours[part] != theirs[part]
        )


class ModelCard(Struct, frozen=True, kw_only=True):
    """Which model a process was told to serve."""

    names: Annotated[tuple[str, ...], Meta(min_length=1)]
    is_named: bool = False  # by `--served-model-name`; otherwise its name is its MODEL
    source: str  # its MODEL, as a whole path if that is a folder
    digest: str = ""  # of the bundle that a node can send
    weights: str = ""  # a sample of its files, by which a copy is known at any path

    @property
    def name(self) -> str:
        return self.names[0]


class NodeInfo(Struct, frozen=True, kw_only=True):
    """Fixed for the life of a process."""

    boot_id: str
    role: Role
    peer_port: int
    fingerprint: Fingerprint
    num_blocks: int
    context_tokens: int
    max_num_seqs: int
    max_queued: int
    kernels: str = ""
    transports: list[str] = []
    adapters: dict[str, str] = {}  # digests, by name
    features: list[str] = []
    tier: str = "tuned"  # or general
    tls: bool = False  # on its peer and KV ports
    card: ModelCard | None = None  # release 0.1 has none
    tower: str = ""  # the digest of its vision tower
    groups: Groups = ()  # of its cache, beyond the first
    replicas: Annotated[int, Meta(ge=1, le=1024)] = 1  # in its process, each a node to a router
    replica: int = 0  # which of them this is


def replica_path(index: int) -> str:
    """Under which that replica has the routes of a node."""
    return f"/replicas/{index}" if index else ""


class Rates(Struct, frozen=True):
    """Measured by the node, on recent work."""

    compute_tokens_per_s: float
    fetch_tokens_per_s: float
    decode_step_s: float
    tower_token_s: float = 0.0  # the vision tower's time for one of an image's tokens


class HeldAdapters(Struct, frozen=True):
    """Of those that come on demand."""

    digests: tuple[str, ...]  # in a slot, or on their way to one
    spare_slots: int  # that no sequence needs
    load_s: float  # for one, lately


class Load(Struct, frozen=True, kw_only=True):
    rates: Rates
    sequences: int = 0  # generating, or about to
    queued: int = 0  # requests and prefill jobs that have no blocks yet
    queued_tokens: int = 0  # prompt tokens still to be computed here
    active_blocks: int = 0
    wanted_blocks: int = 0  # by what is queued
    last_priority: int = 0  # of the sequence that would be preempted first
    leaving: bool = False
    role: Role | None = None  # one that a router has given it, in place of `NodeInfo.role`
    settling: bool = False  # it has changed role so lately that no node should yet
    held_adapters: HeldAdapters | None = None
