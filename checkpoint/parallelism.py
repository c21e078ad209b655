"""A node's shape: how many ranks it has, on how many machines, and what each one holds."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..common.errors import StartupError
from .config import ModelConfig, ModelShape


class Place(NamedTuple):
    stage: int
    replica: int
    share: int  # among the `tensor` ranks that run the same layers on the same sequences


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1  # replicas, each with sequences of its own
    experts: bool = False  # a rank holds some experts whole, rather than a slice of each
    machines: int = 1
    layers: tuple[int, ...] = ()  # in each stage, unless they are balanced by cost

    def __post_init__(self) -> None:
        if self.data > 1 and not self.experts:
            raise StartupError(
                f"--data-parallel-size {self.data} needs --enable-expert-parallel; "
                "without experts to share, run more nodes"
            )
        if self.ranks % self.machines:
            raise StartupError(
                f"--nnodes {self.machines} cannot share {self.ranks} ranks evenly; they are "
                "--tensor-parallel-size times --pipeline-parallel-size times --data-parallel-size"
            )
        if self.layers and (len(self.layers) != self.pipeline or min(self.layers) < 1):
            raise StartupError(
                f"--pipeline-layers needs a positive number for each of {self.pipeline} stages"
            )

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.machines

    def rank(self, stage: int, replica: int, share: int = 0) -> int:
        """Those that exchange most are neighbours, and so the likeliest to share a machine."""
        return (stage * self.data + replica) * self.tensor + share

    def place(self, rank: int) -> Place:
        return Place(*divmod(rank // self.tensor, self.data), rank % self.tensor)

    def of_replica(self, replica: int) -> list[int]:
        return [rank for rank in range(self.ranks) if self.place(rank).replica == replica]

    def sampler(self, replica: int = 0) -> int:
        """The rank whose tokens count."""
        return self.rank(self.pipeline - 1, replica)

    def stages(self, config: ModelShape) -> list[range]:
        """Each one's layers. The last has fewer, since it has the head too."""
        count, others = config.num_hidden_layers, self.pipeline - 1
        if self.layers or not others:
            return [
                range(*each) for each in pairwise(accumulate(self.layers or [count], initial=0))
            ]
        head, starts, bounds = _head_in_layers(config), config.stage_starts(), [0]
        before_last = count - max((count + head) / self.pipeline - head, 1)
        for stage in range(1, self.pipeline):
            free = [at for at in starts[: len(starts) + stage - others] if at > bounds[-1]]
            bounds.append(min((abs(at - before_last * stage / others), at) for at in free)[1])
        return [range(*each) for each in pairwise([*bounds, count])]

    def flag_beyond_tensor(self) -> str:
        """The first that asks for more than tensor parallelism does, if any."""
        if self.pipeline > 1:
            return f"--pipeline-parallel-size {self.pipeline}"
        return "--enable-expert-parallel" if self.experts else ""

    def check(self, config: ModelShape) -> None:
        config.check_ranks(self.tensor)
        count = config.num_hidden_layers
        if self.layers and sum(self.layers) != count:
            raise StartupError(f"--pipeline-layers must add up to the model's {count} layers")
        if not (flag := self.flag_beyond_tensor()):
            return
        if not isinstance(config, ModelConfig):
            raise StartupError(
                f"{flag} needs a model of the tuned tier; use --tensor-parallel-size"
            )
        starts = config.stage_starts()
        if self.pipeline > len(starts) + 1:
            raise StartupError(f"{flag}: this model can be cut into at most {len(starts) + 1}")
        if cuts := sorted(set(accumulate(self.layers[:-1])).difference(starts)):
            raise StartupError(
                f"--pipeline-layers: layer {cuts[0]} needs more than the hidden state from the one "
                f"before it; a stage can begin at {', '.join(map(str, starts))}"
            )
        experts, holders = config.experts.count if config.experts else 0, self.tensor * self.data
        if self.experts and experts < holders:
            reason = f"{experts} experts are too few for {holders} ranks"
            raise StartupError(
                f"--enable-expert-parallel: {reason if experts else 'this model has no experts'}"
            )


ONE_RANK = Parallelism()


def _head_in_layers(config: ModelShape) -> float:
    """By the parameters that a token meets."""
    assert isinstance(config, ModelConfig)
    head = config.vocab_size * config.hidden_size
    layers = config.matrix_parameters(active=True) - head * (2 - config.tie_word_embeddings)
    return head * config.num_hidden_layers / layers
