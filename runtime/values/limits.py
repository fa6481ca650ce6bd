"""How much work the runtime takes on, and in what order."""

from collections.abc import Awaitable, Callable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WrapValidator,
)

from runtime.validation import ValidatedModel, takes_arguments

_MIB = 1024 * 1024


class Priority(StrEnum):
    """Which of one tenant's waiting work starts first. It gives no lead over other tenants."""

    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"
    IDLE = "idle"


class RateLimit(ValidatedModel):
    """Caps on model calls. A call that would pass one waits. None means no cap.

    Attributes:
        max_in_flight: The most calls that run at once.
        requests_per_minute: The most calls that start in a minute.
        tokens_per_minute: The most tokens that calls use in a minute.
    """

    max_in_flight: PositiveInt | None = None
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None


class Quota(ValidatedModel):
    """A cap on tokens, across all processes. Past it, turns and model calls are refused.

    Attributes:
        tokens: The most input and output tokens together, estimates included.
        per: "day" or "month". Both begin at midnight UTC.
    """

    tokens: NonNegativeInt
    per: Literal["day", "month"]


class TenantLimit(RateLimit):
    """A tenant's caps, and its weight when tenants compete for slots.

    Attributes:
        quota: The tokens of the whole tenant.
        user_quota: The tokens of each of its users.
    """

    weight: PositiveFloat = 1.0
    quota: Quota | None = None
    user_quota: Quota | None = None


def _keep_a_function(value: object, check_mapping: Callable[[object], object]) -> object:
    if not callable(value) or isinstance(value, Mapping):
        return check_mapping(value)
    if not takes_arguments(value, 1):
        raise ValueError("a function must take one argument, the tenant's name")
    return value


if TYPE_CHECKING:
    _Tenants = (
        Mapping[str, TenantLimit]
        | Callable[[str], TenantLimit | Awaitable[TenantLimit | None] | None]
    )
else:
    # With a union, pydantic would describe each fault of a mapping twice.
    _Tenants = Annotated[Mapping[str, TenantLimit], WrapValidator(_keep_a_function)]


class Limits(ValidatedModel):
    """The limits of one runtime. docs/limits.md says what happens past each.

    Attributes:
        max_concurrency: Model calls in flight.
        max_sessions: Sessions that are cached in memory.
        max_cache_bytes: The memory that the histories of idle sessions take.
        max_pending: Open turns, whether queued or running.
        tenant_share: One tenant's share of the open turns that other tenants leave free.
        max_pending_per_session: One session's open turns, in all processes together.
        max_message_bytes: The size in UTF-8 of a message, and of its instructions and metadata.
        max_attachment_bytes: The size of one attachment.
        max_attachments: The attachments of one message, and those that one prompt carries.
        max_total_attachment_bytes: Their size together, in one message and in one prompt.
        max_fork_bytes: The size of a fork, with its attachments and 2 kB for each stored row.
        max_reply_bytes: The size of a turn's text and reasoning.
        max_indexed_passages: Passages that the search indexes hold in memory.
        max_mcp_connections: Connections to MCP servers over HTTP. One tenant can open half.
        max_mcp_processes: MCP servers that run as child processes. One tenant can start half.
        max_feeds: Open feeds. `tenant_share` applies to them too.
        shutdown_grace: Seconds that open turns get to finish when the runtime closes.
        max_silence: Seconds without a heartbeat after which others take this process for dead.
        tenants: The weight and rate limits of particular tenants, by name. Or a function,
            sync or async, from a tenant's name to its `TenantLimit` or None.
        default_tenant: The weight and rate limits of each other tenant.
    """

    max_concurrency: PositiveInt = 256
    max_sessions: PositiveInt = 10_000
    max_pending: PositiveInt = 8_000
    tenant_share: float = Field(default=0.75, gt=0, le=1)
    max_pending_per_session: PositiveInt = 32
    max_message_bytes: PositiveInt = _MIB
    max_reply_bytes: PositiveInt = 4 * _MIB
    max_indexed_passages: PositiveInt = 200_000
    shutdown_grace: NonNegativeFloat = 10.0
    max_silence: float = Field(default=10.0, ge=0.5)
    max_cache_bytes: PositiveInt = 128 * _MIB
    max_attachment_bytes: PositiveInt = 10 * _MIB
    max_attachments: PositiveInt = 20
    max_total_attachment_bytes: PositiveInt = 20 * _MIB
    max_mcp_connections: PositiveInt = 256
    max_mcp_processes: PositiveInt = 64
    max_fork_bytes: PositiveInt = 512 * _MIB
    max_feeds: PositiveInt = 20_000
    tenants: _Tenants = Field(default_factory=dict)
    default_tenant: TenantLimit = TenantLimit()
