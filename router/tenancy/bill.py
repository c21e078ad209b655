"""What tenants have used. No clock or I/O."""

from collections.abc import Callable
from dataclasses import dataclass

from .tenant import Tenant


@dataclass
class Account:
    """One tenant's tokens of one model in this router. It outlasts any change to the file."""

    on_first_token: Callable[[float], None] = lambda seconds: None
    on_end: Callable[[int], None] = lambda status: None  # of an HTTP request
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unsettled: int = 0  # not yet counted against its limit; below zero after a refund


@dataclass
class Bill:
    """One HTTP request's. Prompts are paid for before they wait, and output as it is made."""

    tenant: Tenant
    account: Account
    prepaid: int = 0
    refundable: bool = True  # not once its prompt may be sent after the HTTP request has ended
    account_of: Callable[[str], Account] | None = None  # the tenant's, by model

    def move_to(self, model_name: str) -> None:
        """Until a request has been read, it counts for the router's first model."""
        if self.account_of:
            self.account = self.account_of(model_name)

    def prompt_sent(self, tokens: int) -> None:
        covered = min(tokens, self.prepaid)
        self.prepaid -= covered
        self.account.prompt_tokens += tokens
        self.account.unsettled += tokens - covered

    def first_token(self, seconds: float, cached_tokens: int) -> None:
        self.account.on_first_token(seconds)
        self.account.cached_tokens += cached_tokens

    def generated(self, tokens: int) -> None:
        self.account.output_tokens += tokens
        self.account.unsettled += tokens

    def close(self) -> None:
        """Prompts that no node was given cost nothing."""
        if self.refundable:
            self.account.unsettled -= self.prepaid
            self.prepaid = 0
