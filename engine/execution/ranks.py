"""What a node's ranks exchange in a step, through torch.distributed: NCCL, or gloo on a CPU.

Only tensors travel. Its collectives for objects would unpickle what a socket gave them.
"""

import os
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn import functional

from ...checkpoint.parallelism import Parallelism, Place
from ...common.errors import StartupError
from ...common.machine import usable_cores
from ...common.sockets import LOOPBACK, interface_of
from ...kernels.backend import Backend, Experts
from ...layers.sharding import Shard
from ..settings import EngineSettings
from .gpu import choose_device

if TYPE_CHECKING:
    from .small_sums import SmallSums

# For the slowest rank to load its weights. The links between ranks show a lost one much sooner.
_PATIENCE = timedelta(hours=2)
_INTERFACE_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


@dataclass(frozen=True, kw_only=True)
class RankShard(Shard):
    device: torch.device
    splitters: Any = None  # the process group of its `size` ranks; None is all of the node's
    twins: Any = None  # that of the ranks in its place in every replica
    small_sums: "SmallSums | None" = None
    _rows: list[int] = field(default_factory=list)
    _sending: deque[Any] = field(default_factory=deque)

    def with_faster_sums(self, dtype: torch.dtype, capture: bool) -> Shard:
        spans_machines = self.node.local_ranks % self.size
        has_kernel = self.device.type == "cuda" and dtype in (torch.bfloat16, torch.float32)
        if self.size == 1 or spans_machines or not has_kernel:
            return self
        from .small_sums import faster_small_sums

        group = self.splitters or distributed.group.WORLD
        sums = faster_small_sums(group, self.device, dtype, capture and self.can_replay)
        return replace(self, small_sums=sums)

    def smallest(self, value: int) -> int:
        least = torch.tensor(value, device=self.device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return int(least)

    def agree(self, token_ids: Tensor) -> None:
        if self.size > 1:
            distributed.broadcast(token_ids, self.in_node - self.rank, group=self.splitters)

    def embed(self, look_up: Callable[[Tensor], Tensor], token_ids: Tensor, vocab: int) -> Tensor:
        if self.size == 1:
            return look_up(token_ids)
        self.agree(token_ids)
        span = self.span(vocab)
        own = token_ids.clamp(span.start, span.stop - 1)
        return self.sum(look_up(own - span.start) * (own == token_ids)[:, None])

    def sum(self, partial: Tensor) -> Tensor:
        if self.small_sums and self.small_sums.takes(partial):
            return self.small_sums(partial)
        if self.size > 1:
            distributed.all_reduce(partial, group=self.splitters)
        return partial

    def join(self, own: Tensor, width: int) -> Tensor:
        if self.size == 1:
            return own
        padded = functional.pad(own, (0, -(-width // self.size) - own.shape[1]))
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded, group=self.splitters)
        spans = [Shard(rank, self.size).span(width) for rank in range(self.size)]
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, spans, strict=True)], 1)

    def begin_step(self, rows: tuple[int, ...]) -> None:
        self._rows[:] = rows

    def mix(self, ops: Backend[Any], x: Tensor, scores: Tensor, experts: Experts[Any]) -> Tensor:
        """Every twin gets every row, since asking the device where each must go would stall it."""
        if self.replicas == 1:
            return ops.mix_experts(x, scores, experts)
        ours = [len(x)] * self.replicas
        theirs = self._rows or ours
        rows = self._exchange(torch.cat([x, scores], 1).repeat(self.replicas, 1), ours, theirs)
        x, scores = (part.contiguous() for part in rows.tensor_split([x.shape[1]], dim=1))
        terms = self._exchange(ops.mix_experts(x, scores, experts), theirs, ours)
        return terms.view(self.replicas, ours[0], -1).sum(0)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        distributed.all_to_all_single(out, rows, received, sent, group=self.twins)
        return out

    def receive(self, hidden: Tensor) -> None:
        distributed.recv(hidden, self.node.rank(self.stage - 1, self.replica, self.rank))

    def pass_on(self, hidden: Tensor) -> None:
        following = self.node.rank(self.stage + 1, self.replica, self.rank)
        copy = hidden.clone()  # the next captured step writes over it
        self._sending.append((distributed.isend(copy, following), copy))
        if len(self._sending) > self.stages + 1:  # more than are in flight, so its step has ended
            self._sending.popleft()[0].wait()


def rank_settings(settings: EngineSettings, rank: int, node: Parallelism) -> EngineSettings:
    """A machine's ranks share out the threads, and take memory and GPUs as nodes would."""
    return replace(
        settings,
        threads=max((settings.threads or usable_cores()) // node.local_ranks, 1),
        node_index=settings.node_index + rank % node.local_ranks,
        node_count=max(settings.node_count, node.local_ranks),
    )


def join_ranks(
    settings: EngineSettings,
    rank: int,
    node: Parallelism,
    meeting: tuple[str, int],
    listener: socket.socket | None,
    own_host: str = LOOPBACK,
) -> RankShard:
    """Wait for the others. They meet at that address, where the first has `listener`."""
    device, _ = choose_device(settings)
    on_gpu = device.type != "cpu"
    is_pinned = ":" in settings.device and node.local_ranks > 1
    if on_gpu and (is_pinned or torch.cuda.device_count() < node.local_ranks):
        raise StartupError(
            f"{node.local_ranks} ranks on one machine need that many GPUs, and --device auto or "
            f"cuda; torch sees {torch.cuda.device_count()}, and CUDA_VISIBLE_DEVICES chooses which"
        )
    # Neither library authenticates its peers, so on one machine neither may listen beyond it.
    for variable in _INTERFACE_VARIABLES:
        if node.machines == 1 or variable not in os.environ:
            os.environ[variable] = interface_of(own_host)
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        *meeting,
        node.ranks,
        is_master=rank == 0,
        timeout=_PATIENCE,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = "nccl" if on_gpu else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=node.ranks, timeout=_PATIENCE
    )
    stage, replica, share = node.place(rank)
    return RankShard(
        share,
        node.tensor,
        # A CUDA graph holds NCCL's kernels, but only for sizes that it knows beforehand.
        # The C++ kernels' replay could not call gloo.
        can_replay=node.data == 1 and (on_gpu or node.tensor == 1),
        stage=stage,
        replica=replica,
        node=node,
        device=device,
        splitters=_own_group(node, lambda place: (place.stage, place.replica)),
        twins=_own_group(node, lambda place: (place.stage, place.share)),
    )


def _own_group(node: Parallelism, key: Callable[[Place], tuple[int, int]]) -> Any:
    """Of the ranks whose places have the same key. None if that is all of them, or one."""
    groups: dict[tuple[int, int], list[int]] = {}
    for rank in range(node.ranks):
        groups.setdefault(key(node.place(rank)), []).append(rank)
    if len(groups) in (1, node.ranks):
        return None
    return distributed.new_subgroups_by_enumeration(list(groups.values()), _PATIENCE)[0]
