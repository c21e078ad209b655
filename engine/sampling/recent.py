"""State for each sequence that is only a cache of its tokens, so that nobody has to free it."""

from typing import Generic, TypeVar

T = TypeVar("T")

_STEPS_KEPT = 32


class Recent(Generic[T]):
    """Forgets a sequence some steps after it was last asked for."""

    def __init__(self) -> None:
        self._young: dict[int, T] = {}
        self._old: dict[int, T] = {}
        self._steps = 0

    def get(self, sequence: int) -> T | None:
        if sequence in self._old:
            self._young[sequence] = self._old.pop(sequence)
        return self._young.get(sequence)

    def put(self, sequence: int, state: T) -> T:
        self._young[sequence] = state
        return state

    def next_step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_KEPT == 0:
            self._young, self._old = {}, self._young
