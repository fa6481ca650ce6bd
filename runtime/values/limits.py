"""How much work the runtime takes on, and in what order."""

from collections.abc import Mapping
from enum import StrEnum

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from runtime.validation import Settings

_MIB = 1024 * 1024


class Priority(StrEnum):
    """Orders one tenant's work. It gains nothing over other tenants."""

    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"
    IDLE = "idle"


class RateLimit(Settings):
    """Caps on model calls. None is no cap."""

    max_in_flight: PositiveInt | None = None
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None


class TenantLimit(RateLimit):
    """A tenant's caps, and its weight when tenants compete for slots."""

    weight: PositiveFloat = 1.0


class Limits(Settings):
    """The limits of one runtime. docs/limits.md says what happens past each."""

    max_concurrency: PositiveInt = 256
    max_sessions: PositiveInt = 10_000
    max_pending: PositiveInt = 8_000
    tenant_share: float = Field(default=0.75, gt=0, le=1)
    max_pending_per_session: PositiveInt = 32
    max_message_bytes: PositiveInt = _MIB
    max_reply_bytes: PositiveInt = 4 * _MIB
    max_indexed_passages: PositiveInt = 200_000
    shutdown_grace: NonNegativeFloat = 10.0
    tenants: Mapping[str, TenantLimit] = Field(default_factory=dict)
    default_tenant: TenantLimit = TenantLimit()
