"""A node's role, which routers may change. No clock or I/O."""

from ..protocol.cluster import Role

_SETTLING_S = 10.0  # for the loads to show what a change has done


class Duty:
    """The node has the last word, so that however many routers ask, it changes once."""

    def __init__(self) -> None:
        self.assigned: Role | None = None  # in place of the role that it started with
        self.changes = 0
        self.settling = False
        self._settled_at = 0.0

    def assign(self, role: Role, now: float) -> None:
        if not self.settling and role != self.assigned:
            self.assigned, self.settling, self._settled_at = role, True, now + _SETTLING_S
            self.changes += 1

    def tick(self, now: float) -> None:
        self.settling = now < self._settled_at
