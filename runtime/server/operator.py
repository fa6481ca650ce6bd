"""The routes that see across tenants, and so are for the operator alone."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Response
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from pydantic import BaseModel

from runtime import InvalidInputError
from runtime.server.api import ChatApi
from runtime.server.errors import ErrorBody
from runtime.server.metrics import Metrics
from runtime.server.route import route_class

_BUSIEST = 8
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
    """Serve `/metrics`, and the statistics that the console charts.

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
        route_class=route_class(_MAX_BODY_BYTES),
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

    return router
