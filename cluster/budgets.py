"""Limits on tokens a minute. What has been spent drains away evenly, a limit's worth a minute."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Balance:
    granted: bool
    spent: float  # with the tokens asked for, if they were granted; it can pass the limit


class Budgets(Protocol):
    async def spend(self, name: str, limit: int, used: int, asked: int) -> Balance | None:
        """Count the `used` tokens, then the `asked` ones if they fit. None if it cannot tell.

        More than a whole limit fits when nothing is spent, or it could never be served.
        """


class MemoryBudgets:
    """For one router alone."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._spent: dict[str, tuple[float, float]] = {}  # tokens, and as of when

    async def spend(self, name: str, limit: int, used: int, asked: int) -> Balance:
        now = self._clock()
        spent, at = self._spent.get(name, (0.0, now))
        spent = max(max(spent - (now - at) * limit / 60, 0) + used, 0)
        if granted := spent + min(asked, limit) <= limit:
            spent += asked
        self._spent[name] = spent, now
        return Balance(granted, spent)
