"""Tensor parallelism's collectives, between the processes of one node: NCCL, or gloo on a CPU."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn import functional

from ...common.errors import StartupError
from ...common.machine import usable_cores
from ...layers.sharding import Shard
from ..settings import EngineSettings
from .gpu import choose_device


@dataclass(frozen=True, kw_only=True)
class RankShard(Shard):
    device: torch.device

    def smallest(self, value: int) -> int:
        least = torch.tensor(value, device=self.device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return int(least)

    def agree(self, token_ids: Tensor) -> None:
        distributed.broadcast(token_ids, 0)

    def embed(self, look_up: Callable[[Tensor], Tensor], token_ids: Tensor, vocab: int) -> Tensor:
        self.agree(token_ids)
        span = self.span(vocab)
        own = token_ids.clamp(span.start, span.stop - 1)
        return self.sum(look_up(own - span.start) * (own == token_ids)[:, None])

    def sum(self, partial: Tensor) -> Tensor:
        distributed.all_reduce(partial)
        return partial

    def join(self, own: Tensor, width: int) -> Tensor:
        padded = functional.pad(own, (0, -(-width // self.size) - own.shape[1]))
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded)
        spans = [Shard(rank, self.size).span(width) for rank in range(self.size)]
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, spans, strict=True)], 1)


def rank_settings(settings: EngineSettings, rank: int, size: int) -> EngineSettings:
    """Ranks share out their node's threads, and take memory and GPUs as nodes would."""
    return replace(
        settings,
        threads=max((settings.threads or usable_cores()) // size, 1),
        node_index=settings.node_index + rank,
        node_count=max(settings.node_count, size),
    )


def join_ranks(
    settings: EngineSettings, rank: int, size: int, port: int, listener: socket.socket | None
) -> RankShard:
    """Wait for the others. They meet at `port` on loopback, where the first has `listener`."""
    device, _ = choose_device(settings)
    on_gpu = device.type != "cpu"
    if on_gpu and (":" in settings.device or torch.cuda.device_count() < size):
        raise StartupError(
            f"--tensor-parallel-size {size} needs that many GPUs, and --device auto or cuda; "
            f"torch sees {torch.cuda.device_count()}, and CUDA_VISIBLE_DEVICES chooses which"
        )
    # Neither library authenticates its peers, so neither may listen beyond this machine.
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1",
        port,
        size,
        is_master=rank == 0,
        master_listen_fd=listener.detach() if listener else None,
    )
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size
    )
    # A CUDA graph holds NCCL's kernels. The C++ kernels' replay could not call gloo.
    return RankShard(rank, size, can_replay=on_gpu, device=device)
