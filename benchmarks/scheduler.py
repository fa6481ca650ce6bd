"""Time a scheduler pick with few and with many tenants waiting, and an uncontended slot.

Run: python benchmarks/scheduler.py
"""

from collections import deque
from time import process_time

import anyio

from runtime.scheduler.backlog import RequestState, SlotRequest
from runtime.scheduler.scheduler import Scheduler
from runtime.scheduler.slots import Slots
from runtime.values.limits import Limits, Priority, RateLimit
from runtime.values.model import Endpoint

ROUNDS = 30_000
SLOTS = 8
ENDPOINT = Endpoint("http://127.0.0.1/v1", "model")


def pick(tenants: int, cap: RateLimit | None) -> float:
    """Return the microseconds to release a slot, grant it, and queue one more request."""
    scheduler = Scheduler(Limits(max_concurrency=256 if cap else SLOTS))
    running: deque[SlotRequest] = deque()

    def ask(now: float, tenant: str) -> None:
        request = scheduler.ask(now, tenant, "user", Priority.MEDIUM, ENDPOINT, cap)
        if request.state is RequestState.RUNNING:
            running.append(request)

    for n in range(3 * tenants):
        ask(0.0, f"tenant{n % tenants}")
    began = process_time()
    for n in range(ROUNDS):
        now, done = n / 100, running.popleft()
        scheduler.end(done, now, succeeded=True)
        while request := scheduler.grant(now):
            running.append(request)
        ask(now, str(done.tenant.key))
    return (process_time() - began) / ROUNDS * 1e6


async def uncontended() -> float:
    slots = Slots(Limits())
    began = process_time()
    for _ in range(ROUNDS):
        async with slots.hold(tenant="tenant", user="user", endpoint=ENDPOINT):
            pass
    return (process_time() - began) / ROUNDS * 1e6


def main() -> None:
    for name, cap in ("a slot", None), ("one endpoint", RateLimit(max_in_flight=SLOTS)):
        few, many = (min(pick(tenants, cap) for _ in range(3)) for tenants in (10, 10_000))
        print(f"waiting for {name}: {few:.1f} µs with 10 tenants, {many:.1f} µs with 10,000")
    print(f"uncontended hold and release: {min(anyio.run(uncontended) for _ in range(3)):.1f} µs")


if __name__ == "__main__":
    main()
