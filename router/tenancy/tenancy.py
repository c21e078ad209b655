"""A router's tenants: their keys, their limits, and the upkeep of both."""

import asyncio
import math
from functools import partial

from ...cluster.budgets import Balance, Budgets
from ...common.errors import RequestError
from .bill import Bill
from .file import TenantFile
from .metrics import TenantMetrics
from .tenant import OPERATOR, Tenant

_UPKEEP_S = 1.0


class Tenancy:
    def __init__(self, file: TenantFile, budgets: Budgets, metrics: TenantMetrics) -> None:
        self._file, self._budgets, self._metrics = file, budgets, metrics

    def open_bill(self, keys: list[bytes]) -> Bill | None:
        tenant = self._file.owner(keys)
        if not tenant:
            return None
        account_of = partial(self._metrics.account, tenant.name)
        return Bill(tenant, account_of(), account_of=account_of)

    def reopen_bill(self, name: str, model_name: str, prepaid: int) -> Bill:
        """For a request whose prompt was paid for on another router."""
        for tenant in (OPERATOR, *self._file.tenants):
            if tenant.name == name:
                return Bill(tenant, self._metrics.account(name, model_name), prepaid)
        raise RequestError(f"{name} is no longer a tenant", status=403)

    def close_bill(self, bill: Bill, status: int) -> None:
        bill.close()
        bill.account.on_end(status)

    async def prepay(self, bill: Bill, tokens: int, headers: dict[str, str]) -> None:
        """Take a request's prompts from the limit, or refuse it. Adds to the reply's headers."""
        if not (limit := bill.tenant.tokens_per_minute):
            return
        if not (balance := await self._spend(bill.tenant, limit, tokens)):
            return
        headers |= _limit_headers(limit, balance)
        if balance.granted:
            bill.prepaid = tokens
            return
        wait_s = max(math.ceil((balance.spent + min(tokens, limit) - limit) * 60 / limit), 1)
        headers["retry-after"] = str(wait_s)
        raise RequestError(
            f"{bill.tenant.name} has used {balance.spent:.0f} of its {limit} tokens a minute, "
            f"and this request needs {tokens}; try again in {wait_s} s",
            code="rate_limit_exceeded",
            status=429,
        )

    async def run(self) -> None:
        async def reread() -> None:
            while True:
                await asyncio.sleep(_UPKEEP_S)
                await asyncio.to_thread(self._file.refresh)

        async def settle() -> None:
            while True:
                await self.settle()
                await asyncio.sleep(_UPKEEP_S)

        await asyncio.gather(reread(), settle())

    async def settle(self) -> None:
        """Count what running requests have generated, so that other routers see it."""
        for tenant in self._file.tenants:
            if not tenant.tokens_per_minute:
                self._take_unsettled(tenant)
            elif any(account.unsettled for account in self._metrics.accounts(tenant.name)):
                await self._spend(tenant, tenant.tokens_per_minute, 0)

    async def _spend(self, tenant: Tenant, limit: int, asked: int) -> Balance | None:
        return await self._budgets.spend(tenant.name, limit, self._take_unsettled(tenant), asked)

    def _take_unsettled(self, tenant: Tenant) -> int:
        """A tenant has one limit for all models."""
        tokens = 0
        for account in self._metrics.accounts(tenant.name):
            tokens, account.unsettled = tokens + account.unsettled, 0
        return tokens


def _limit_headers(limit: int, balance: Balance) -> dict[str, str]:
    minutes, seconds = divmod(math.ceil(balance.spent * 60 / limit), 60)
    return {
        "x-ratelimit-limit-tokens": str(limit),
        "x-ratelimit-remaining-tokens": str(max(int(limit - balance.spent), 0)),
        "x-ratelimit-reset-tokens": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
    }
