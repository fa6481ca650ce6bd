"""The routes that see across tenants, and so are for the operator alone."""

import base64
import heapq
import json
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import BaseModel

from runtime import InvalidInputError, SessionKey
from runtime.server.api import ChatApi
from runtime.server.billing import add_billing_routes
from runtime.server.body_limit import BodyLimit
from runtime.server.errors import ErrorBody, FieldError
from runtime.server.figures import Figures
from runtime.server.metrics import Metrics
from runtime.server.route import route_class
from runtime.server.views import PendingView

_BUSIEST = 8
_MAX_PAGE = 200
_MAX_BODY_BYTES = 1024
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


class TenantLoad(BaseModel):
    tenant: str
    running: int
    waiting: int


class Percentiles(BaseModel):
    """Seconds, over the last minute."""

    p50: float
    p95: float


class Capacity(BaseModel):
    """The limits on `running`, `open_turns` and `sessions`."""

    running: int
    open_turns: int
    sessions: int


class LiveStatistics(BaseModel):
    """The figures of all `workers`. `turns` are totals by status, and `refusals` by error code.

    `tenants` are the eight with the most work waiting, and `slots` the eight that hold the most.
    """

    running: int
    waiting: int
    open_turns: int
    sessions: int
    tenants: list[TenantLoad]
    turns: dict[str, int]
    first_text: Percentiles | None
    duration: Percentiles | None
    workers: int
    capacity: Capacity
    refusals: dict[str, int]
    slots: list[TenantLoad]


class WaitingEntry(BaseModel):
    tenant: str
    user: str
    source: str
    conversation: str
    number: int
    pending: list[PendingView]


class WaitingPage(BaseModel):
    turns: list[WaitingEntry]
    next_after: str | None


def _cursor(entry: WaitingEntry) -> str:
    parts = json.dumps(
        [entry.tenant, entry.user, entry.source, entry.conversation], ensure_ascii=False
    )
    return base64.urlsafe_b64encode(parts.encode()).decode()


def _key_at(cursor: str) -> SessionKey:
    try:
        tenant, user, source, conversation = json.loads(base64.urlsafe_b64decode(cursor))
        return SessionKey(tenant, user, source, conversation)
    except (ValueError, TypeError, RecursionError, InvalidInputError):
        raise FieldError("after", "Send the `next_after` of a page, or leave it out.") from None


def _percentiles(samples: Sequence[float]) -> Percentiles | None:
    if not samples:
        return None
    ranked = sorted(samples)
    p50, p95 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.95))
    return Percentiles(p50=p50, p95=p95)


def _statistics(now: Figures) -> LiveStatistics:
    def value(name: str) -> int:
        return now.value(f"session_runtime_{name}")

    def loads(order: Callable[[str], tuple[int, int]]) -> list[TenantLoad]:
        return [
            TenantLoad(tenant=name, running=now.running[name], waiting=now.waiting[name])
            for name in heapq.nlargest(_BUSIEST, now.running, key=order)
        ]

    holders = loads(lambda name: (now.running[name], now.waiting[name]))
    return LiveStatistics(
        running=value("pool_running"),
        waiting=value("pool_waiting"),
        open_turns=value("open_turns"),
        sessions=value("sessions"),
        tenants=loads(lambda name: (now.waiting[name], now.running[name])),
        turns=now.by_label("session_runtime_turns_total", "status"),
        first_text=_percentiles(now.first_text),
        duration=_percentiles(now.duration),
        workers=now.workers,
        capacity=Capacity(
            running=value("max_concurrency"),
            open_turns=value("max_pending"),
            sessions=value("max_sessions"),
        ),
        refusals=now.by_label("session_runtime_refusals_total", "reason"),
        slots=[each for each in holders if each.running],
    )


def operator_router(chat: ChatApi, metrics: Metrics, *, operator: Callable[..., Any]) -> APIRouter:
    """Serve `/metrics`, the statistics that the console charts, waiting turns and charges.

    `operator` is a FastAPI dependency that returns True for the operator.
    """
    if not callable(operator):
        raise InvalidInputError("operator must be a dependency that returns True for the operator.")

    async def admit(verdict: Annotated[Any, Depends(operator)]) -> None:
        # Require exactly True. If the identity dependency were passed here by mistake, its
        # truthy result would admit every user.
        if verdict is not True:
            raise HTTPException(403, "This is for the operator only.")

    router = APIRouter(
        route_class=route_class(BodyLimit(_MAX_BODY_BYTES)),
        dependencies=[Depends(admit)],
        responses={
            "4XX": {"model": ErrorBody, "description": "The caller is not the operator."},
            "503": {"model": ErrorBody, "description": "The runtime is not open."},
        },
    )

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def read_metrics() -> Response:
        """The metrics of all workers, for Prometheus."""
        return Response(await metrics.exposition(chat.runtime), media_type=_EXPOSITION)

    @router.get("/api/v1/operator/statistics")
    async def read_statistics() -> LiveStatistics:
        """The load and latency of all workers now."""
        return _statistics(await metrics._of_all_workers(chat.runtime))

    @router.get("/api/v1/operator/waiting")
    async def list_waiting_turns(
        tenant: str | None = None,
        user: str | None = None,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE)] = 50,
        after: str | None = None,
    ) -> WaitingPage:
        """The turns that wait for a decision, of one tenant or of all, in any process."""
        entries: list[WaitingEntry] = []
        start = _key_at(after) if after else None
        async for turn in chat.runtime.waiting_turns(tenant, user, after=start):
            if len(entries) == limit:
                return WaitingPage(turns=entries, next_after=_cursor(entries[-1]))
            entry = WaitingEntry(
                tenant=turn.key.tenant,
                user=turn.key.user,
                source=turn.key.source,
                conversation=turn.key.conversation,
                number=turn.number,
                pending=[PendingView.of(each, chat._service.reveal) for each in turn.calls],
            )
            entries.append(entry)
        return WaitingPage(turns=entries, next_after=None)

    add_billing_routes(router, chat)
    return router
