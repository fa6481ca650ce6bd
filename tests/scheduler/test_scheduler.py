import gc
import sys
from collections import Counter
from math import inf

import pytest

from runtime.scheduler.rates import Limiter
from runtime.values.limits import Priority, RateLimit, TenantLimit
from runtime.values.model import Endpoint
from tests.scheduler.simulation import A, B, Simulation

ONE = RateLimit(max_in_flight=1)


@pytest.mark.parametrize("slots", [1, 3, 20])
def test_a_newcomer_starts_within_one_call_however_many_tenants_flood(slots):
    sim = Simulation(slots)
    for tenant in range(30):
        sim.ask(f"flood{tenant}", 0.2, times=50)
    sim.run(10)  # Until each has had a turn, they are newcomers too.
    for visit in range(5):
        sim.run(sim.now + 1.03)
        quiet = sim.ask(f"quiet{visit}", 0.2)
        sim.run(sim.now + 0.2)
        assert quiet in sim.started


def test_leaving_and_returning_gains_nothing():
    sim = Simulation(1)
    sim.ask("steady", 0.1, times=2000)

    def again():
        sim.ask("visitor", 5, then=again)

    again()
    sim.run(200)
    assert len(sim.starts("steady")) == pytest.approx(1000, rel=0.1)


def test_absence_earns_nothing():
    sim = Simulation(1)
    sim.ask("steady", times=500)
    sim.ask("visitor")
    sim.run(200)
    sim.ask("visitor", times=100)
    sim.run(220)
    assert len(sim.starts("visitor")) <= 13


@pytest.mark.parametrize(
    "options", [{}, {"endpoint": A, "rate_limit": RateLimit(max_in_flight=20)}]
)
def test_long_calls_do_not_crowd_out_short_ones(options):
    sim = Simulation(100 if options else 20)
    sim.ask("short", 0.5, times=3000, **options)
    sim.ask("long", 30, times=200, **options)
    sim.run(100)
    per_period = Counter(start // 10 for start in sim.starts("short"))
    assert all(150 <= per_period[period] <= 260 for period in range(10))


def test_a_stream_of_newcomers_starves_nobody():
    sim = Simulation(1)
    sim.ask("steady", times=100)
    for tenant in range(400):
        sim.ask(f"new{tenant}")
        sim.run(sim.now + 0.5)
    assert len(sim.starts("steady")) > 15


def test_users_take_turns_whichever_endpoints_they_use():
    sim = Simulation(1)
    for user, endpoint in ("a", A), ("b", A), ("c", A), ("d", B):
        sim.ask("t", user=user, endpoint=endpoint, times=100)
    sim.run(80)
    served = Counter(request.user for request in sim.started)
    assert all(19 <= served[user] <= 22 for user in "abcd")


def test_priorities_order_a_tenants_work():
    sim = Simulation(1)
    sim.ask("t", 0.1)
    for priority, endpoint in zip(reversed(Priority), [A, None, B, A], strict=True):
        sim.ask("t", 0.1, priority=priority, endpoint=endpoint)
    sim.run()
    assert [request.priority for request in sim.started[1:]] == list(Priority)


def test_priority_gains_nothing_over_other_tenants():
    sim = Simulation(1)
    sim.ask("high", priority=Priority.HIGH, times=100)
    sim.ask("low", priority=Priority.LOW, times=100)
    sim.run(100)
    assert 48 <= len(sim.starts("low")) <= 52


def test_overdue_work_moves_but_urgent_work_keeps_most_slots():
    sim = Simulation(1)
    for priority in Priority.HIGH, Priority.MEDIUM, Priority.LOW:
        sim.ask("t", priority=priority, times=200)
    sim.run(100)
    served = Counter(request.priority for request in sim.started)
    assert served["high"] >= 75
    assert min(served["medium"], served["low"]) >= 10


def test_idle_work_takes_only_slots_that_nobody_else_can_use():
    sim = Simulation(2)
    sim.ask("busy", times=100)
    sim.ask("blocked", inf, endpoint=A, rate_limit=ONE, times=5)
    idle = sim.ask("idler", priority=Priority.IDLE)
    sim.run()
    assert idle.started_at == max(sim.starts("busy")) + 1


def test_a_tenants_limit_holds_its_model_calls_only():
    sim = Simulation(9, default_tenant=TenantLimit(max_in_flight=1))
    sim.ask("t", endpoint=A)
    held, plain, other = sim.ask("t", endpoint=B), sim.ask("t"), sim.ask("o", endpoint=A)
    sim.run()
    assert [request.started_at for request in (held, plain, other)] == [1, 0, 0]


def test_big_requests_are_neither_starved_nor_too_big():
    sim = Simulation(9)
    options = {"endpoint": A, "rate_limit": RateLimit(tokens_per_minute=600)}
    sim.ask("t", user="small", tokens=10, times=100, **options)
    big = sim.ask("t", user="big", tokens=6000, **options)
    sim.run()
    assert big.started_at < 3
    assert sim.started[sim.started.index(big) + 1].started_at >= big.started_at + 600


@pytest.mark.parametrize("estimate", [50, 4000])
def test_reported_usage_corrects_the_estimate(estimate):
    sim = Simulation(200)
    limit = RateLimit(tokens_per_minute=60_000)
    sim.ask("t", 5, endpoint=A, rate_limit=limit, tokens=estimate, used=500, times=2000)
    sim.run(600)
    assert 0.85 * 600_000 <= 500 * len(sim.started) <= 1.05 * 600_000


def test_a_rate_debt_outlasts_the_tenant_and_then_is_forgotten():
    sim = Simulation(9, default_tenant=TenantLimit(requests_per_minute=1))
    sim.ask("t", endpoint=A)
    sim.run(10)
    again = sim.ask("t", endpoint=A)
    sim.run()
    assert again.started_at >= 60
    assert not sim.scheduler.statistics().tenants


def test_tenants_that_have_left_cost_no_memory_while_the_pool_stays_busy():
    def meters():
        gc.collect()
        return sum(type(item) is Limiter for item in gc.get_objects())

    before = meters()
    sim = Simulation(2)
    sim.ask("stays", inf, endpoint=A, rate_limit=ONE, times=2)
    for n in range(3000):
        sim.ask(f"t{n}", endpoint=Endpoint("http://c", str(n)))
        sim.cancel(sim.ask(f"gone{n}", endpoint=A))
        sim.run(n + 0.5)
    sim.started.clear()
    sim._plans = {r: plan for r, plan in sim._plans.items() if r.state.name != "ENDED"}
    assert meters() - before < 300


def lines_run(action):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return lines


CROWDS = {
    "tenants": lambda n: {"tenant": f"t{n}"},
    "tenants at a capped endpoint": lambda n: {"tenant": f"t{n}", "endpoint": A, "rate_limit": ONE},
    "tenants at a paced endpoint": lambda n: {
        "tenant": f"t{n}",
        "endpoint": A,
        "rate_limit": RateLimit(requests_per_minute=50),
    },
    "users": lambda n: {"tenant": "t", "user": f"u{n}", "endpoint": A, "rate_limit": ONE},
    "endpoints of a capped tenant": lambda n: {
        "tenant": "capped",
        "endpoint": Endpoint("", f"{n}"),
    },
}


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.slow
def test_a_pick_or_a_cancel_takes_as_many_steps_with_ten_thousand_waiting_as_with_ten(crowd):
    def steps(size):
        sim = Simulation(2, tenants={"capped": TenantLimit(max_in_flight=1)})
        for n in range(size):
            last = sim.ask(**CROWDS[crowd](n), times=max(2, 1000 // size))
        picks = lines_run(lambda: sim.run(200))
        return picks / len(sim.started), lines_run(lambda: sim.cancel(last))

    for few, many in zip(steps(10), steps(10_000), strict=True):
        assert many < 1.5 * few


def caught_between(tenant_limit, endpoint_limit, own=1.0, other=1.0):
    """Keep a tenant's limit and that of the endpoint A full, so that they never open together."""
    sim = Simulation(50, tenants={"caught": tenant_limit})

    def press(tenant, length, **place):
        sim.ask(tenant, length, then=lambda: press(tenant, length, **place), **place)

    for _ in range(3):
        press("caught", own, endpoint=B)
    sim.run(0.5)
    for _ in range(3):
        press("other", other, endpoint=A, rate_limit=endpoint_limit)
    return sim, sim.ask("caught", endpoint=A, rate_limit=endpoint_limit)


@pytest.mark.parametrize(
    ("setting", "within"),
    [
        ((TenantLimit(max_in_flight=1), ONE), 10),
        ((TenantLimit(max_in_flight=1), ONE, 0.37, 30), 7 * 30),
        ((TenantLimit(max_in_flight=1), ONE, 30, 0.37), 100),
        ((TenantLimit(requests_per_minute=60), RateLimit(requests_per_minute=77), 0.1, 0.1), 10),
    ],
)
def test_a_call_that_needs_a_full_tenant_and_a_full_endpoint_does_not_starve(setting, within):
    sim, call = caught_between(*setting)
    sim.run(within)
    assert call in sim.started


def test_a_tenant_keeps_its_room_for_a_paused_endpoint_only_briefly():
    sim, call = caught_between(TenantLimit(max_in_flight=1), ONE)
    while call.tenant.reserved_for is None:
        sim.run(sim.now + 0.25)
    sim.scheduler.throttled(sim.started[-1], 120, sim.now)
    sim.run(30)
    assert call not in sim.started
    assert len(sim.starts("caught")) >= 24
