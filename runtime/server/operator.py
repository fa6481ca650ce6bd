"""The routes that see across tenants, and so are for the operator alone."""

import base64
import heapq
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from pydantic import BaseModel

from runtime import InvalidInputError, SessionKey
from runtime.server.api import ChatApi
from runtime.server.billing import add_billing_routes
from runtime.server.body_limit import BodyLimit
from runtime.server.errors import ErrorBody, FieldError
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


class LiveStatistics(BaseModel):
    """`tenants` are the eight with the most work waiting. `turns` are totals by status."""

    running: int
    waiting: int
    open_turns: int
    sessions: int
    tenants: list[TenantLoad]
    turns: dict[str, int]
    first_text: Percentiles | None
    duration: Percentiles | None


class WaitingEntry(BaseModel):
    user: str
    source: str
    conversation: str
    number: int
    pending: list[PendingView]


class WaitingPage(BaseModel):
    turns: list[WaitingEntry]
    next_after: str | None


def _cursor(entry: WaitingEntry) -> str:
    parts = json.dumps([entry.user, entry.source, entry.conversation], ensure_ascii=False)
    return base64.urlsafe_b64encode(parts.encode()).decode()


def _key_at(tenant: str, cursor: str) -> SessionKey:
    try:
        user, source, conversation = json.loads(base64.urlsafe_b64decode(cursor))
        return SessionKey(tenant, user, source, conversation)
    except (ValueError, TypeError, RecursionError, InvalidInputError):
        raise FieldError("after", "Send the `next_after` of a page, or leave it out.") from None


@dataclass(frozen=True)
class _Scrape:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _percentiles(samples: Sequence[float]) -> Percentiles | None:
    if not samples:
        return None
    ranked = sorted(samples)
    p50, p95 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.95))
    return Percentiles(p50=p50, p95=p95)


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
        """This process's metrics, for Prometheus."""
        scrape = _Scrape(metrics._families(chat.runtime.statistics()))
        return Response(generate_latest(scrape), media_type=_EXPOSITION)

    @router.get("/api/v1/operator/statistics")
    async def read_statistics() -> LiveStatistics:
        """This process's load and latency now."""
        now = chat.runtime.statistics()
        busiest = heapq.nlargest(
            _BUSIEST, now.pool.tenants.items(), key=lambda each: (each[1].waiting, each[1].running)
        )
        return LiveStatistics(
            running=now.pool.running,
            waiting=now.pool.waiting,
            open_turns=now.registry.open_turns,
            sessions=now.registry.sessions,
            tenants=[
                TenantLoad(tenant=name, running=work.running, waiting=work.waiting)
                for name, work in busiest
            ],
            turns=dict(metrics._statuses),
            first_text=_percentiles(metrics._first_text.recent()),
            duration=_percentiles(metrics._duration.recent()),
        )

    @router.get("/api/v1/operator/waiting")
    async def list_waiting_turns(
        tenant: str,
        user: str | None = None,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE)] = 50,
        after: str | None = None,
    ) -> WaitingPage:
        """A tenant's turns that wait for a decision, whichever process left them waiting."""
        entries: list[WaitingEntry] = []
        start = _key_at(tenant, after) if after else None
        async for turn in chat.runtime.waiting_turns(tenant, user, after=start):
            if len(entries) == limit:
                return WaitingPage(turns=entries, next_after=_cursor(entries[-1]))
            entry = WaitingEntry(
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
