import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..checkpoint.adapter_folder import AdapterFolder
from ..common.tls import Tls
from ..kvtransfer.settings import TransportChoice
from ..protocol.bundle import Bundle
from ..protocol.cluster import ModelCard, Role


def new_boot_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class NodeSettings:
    role: Role
    model_name: str
    secret: str = field(repr=False)
    kv_transport: TransportChoice
    host_cache_gib: float
    max_queued: int
    step_timeout_s: float
    grace_s: float
    stream_gap_s: float | None = None  # None leaves it to the node, and 0 sets no limit
    disk_folder: Path | None = None  # this node's own
    disk_cache_gib: float = 0.0
    adapter_folder: AdapterFolder | None = None
    tls: Tls | None = None
    kv_host: str | None = None  # this machine's address, if the node spans several
    card: ModelCard | None = None
    pack: Callable[[], Bundle] | None = None  # for a router that must learn the model
    boot_id: str = field(default_factory=new_boot_id)  # names this one life
