"""The operator's routes for charges, and for each tenant's usage against its quota."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Query
from pydantic import BaseModel

from runtime import Charge, OverloadedError, QuotaStatus
from runtime.server.api import ChatApi

_MAX_PAGE = 200


class ChargeList(BaseModel):
    charges: list[Charge]


class TenantUsage(BaseModel):
    """`today` and `this_month` are tokens, by UTC. `quota` is null for a tenant that has none."""

    tenant: str
    today: int
    this_month: int
    quota: QuotaStatus | None


class UsagePage(BaseModel):
    tenants: list[TenantUsage]
    next_offset: int | None


def add_billing_routes(router: APIRouter, chat: ChatApi) -> None:
    @router.get("/api/v1/operator/charges")
    async def list_charges(
        tenant: str | None = None,
        user: str | None = None,
        since: date | None = None,
        until: date | None = None,
        by: Annotated[list[Literal["user", "day", "model", "purpose"]] | None, Query()] = None,
    ) -> ChargeList:
        """The tokens of all processes' model calls. `since` and `until` are included."""
        rows = await chat.runtime.charges(tenant, user, since=since, until=until, by=by or ())
        return ChargeList(charges=rows)

    @router.get("/api/v1/operator/usage")
    async def list_usage(
        tenant: str | None = None,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE)] = 50,
        offset: Annotated[int, Query(ge=0)] = 0,
    ) -> UsagePage:
        """One tenant, or those that have called a model this month, the largest first."""
        day = datetime.now(UTC).date()
        today: Counter[str] = Counter()
        month: Counter[str] = Counter([] if tenant is None else {tenant: 0})
        for row in await chat.runtime.charges(tenant, since=day.replace(day=1), by=["day"]):
            tokens = row.usage.input_tokens + row.usage.output_tokens
            month[row.tenant] += tokens
            today[row.tenant] += tokens if row.day == day else 0
        end = offset + limit
        page = month.most_common()[offset:end]
        quotas: dict[str, QuotaStatus | None] = {}

        async def read_quota(name: str) -> None:
            with suppress(OverloadedError):  # Its limits could not be looked up.
                quotas[name] = await chat.runtime.quota(name)

        try:
            async with anyio.create_task_group() as tasks:
                for name, _ in page:
                    tasks.start_soon(read_quota, name)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        tenants = [
            TenantUsage(
                tenant=name,
                today=today[name],
                this_month=tokens,
                quota=quotas.get(name),
            )
            for name, tokens in page
        ]
        return UsagePage(tenants=tenants, next_offset=end if end < len(month) else None)
