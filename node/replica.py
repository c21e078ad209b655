"""The ranks that run one scheduler's steps. Only data-parallel attention has several such sets."""

import asyncio
from collections.abc import Callable, Mapping

from ..engine.engine import Engine
from ..engine.execution.executor import Executor, RankExecutor
from ..protocol.ranks import LoadAdapter, PrepareGrammar
from .adapters import LoadOnRank
from .followers import Follower


class Replica:
    def __init__(self, engine: Engine, followers: Mapping[int, Follower], index: int = 0) -> None:
        """`followers` are all of the node's, by rank. The first replica has this process too."""
        self.index, self._engine = index, engine
        self.followers = [followers[rank] for rank in engine.node.of_replica(index) if rank]
        self._sampler = followers.get(engine.node.sampler(index))
        self.ranks: RankExecutor | None = None
        if followers:
            self.ranks = RankExecutor(
                None if index else engine.runner,
                [each.run for each in self.followers],
                self._sampler.next_result if self._sampler else None,
            )
        self.executor: Executor = self.ranks or engine.runner

    @property
    def adapter_loaders(self) -> list[LoadOnRank]:
        return [*self.followers] if self.index else [self._load_adapter, *self.followers]

    def prepare_grammar(self, grammar: str, on_done: Callable[[], object]) -> None:
        """Where it will be used. `on_done` may be called on another thread."""
        if self._sampler:
            compiling = asyncio.create_task(self._sampler(PrepareGrammar(grammar)))
            compiling.add_done_callback(lambda _: on_done())
        else:
            self._engine.grammars.prepare(grammar).add_done_callback(lambda _: on_done())

    async def _load_adapter(self, call: LoadAdapter) -> None:
        assert self._engine.lora
        await asyncio.wrap_future(self._engine.lora.load(call))
