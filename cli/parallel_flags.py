"""The flags that give a node its shape. They are vLLM's."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from ..checkpoint.parallelism import Parallelism
from ..common.errors import StartupError


@dataclass(frozen=True)
class ShapeFlags:
    tensor_parallel_size: Annotated[
        int,
        Option(
            "--tensor-parallel-size",
            "-tp",
            min=1,
            max=64,
            help="GPUs, or processes on a CPU, that each layer is split among.",
        ),
    ] = 1
    pipeline_parallel_size: Annotated[
        int, Option(min=1, max=16, help="Stages, each with some of the layers.")
    ] = 1
    pipeline_layers: Annotated[
        str | None, Option(help="Each stage's layers, as in 31,30. Default: balanced by cost.")
    ] = None
    enable_expert_parallel: Annotated[
        bool, Option(help="Give each rank some experts whole, not a slice of every one.")
    ] = False
    data_parallel_size: Annotated[
        int,
        Option(min=1, max=64, help="Replicas with sequences of their own, that share the experts."),
    ] = 1

    def shape(self, machines: int = 1) -> Parallelism:
        try:
            layers = (
                tuple(map(int, self.pipeline_layers.split(","))) if self.pipeline_layers else ()
            )
        except ValueError:
            raise StartupError(
                "--pipeline-layers must be numbers with commas, as in 31,30"
            ) from None
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        return Parallelism(*sizes, self.enable_expert_parallel, machines, layers)


@dataclass(frozen=True)
class ParallelFlags(ShapeFlags):
    nnodes: Annotated[int, Option(min=1, max=64, help="Machines that the node spans.")] = 1
    node_rank: Annotated[int, Option(min=0, help="This machine's number among them.")] = 0
    master_addr: Annotated[str, Option(help="The host of machine 0.")] = "127.0.0.1"
    master_port: Annotated[
        int, Option(min=1, max=65535, help="The port at which machine 0 awaits the others.")
    ] = 29501
    headless: Annotated[
        bool, Option(help="Changes nothing: only machine 0 ever takes requests.")
    ] = False
    rank_timeout: Annotated[
        float, Option(min=1, help="Seconds of a rank's silence after which the whole node exits.")
    ] = 10.0

    @property
    def parallelism(self) -> Parallelism:
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        return self.shape(self.nnodes)
