import random
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.scheduler.backlog import RequestState
from runtime.scheduler.scheduler import Scheduler
from runtime.values.limits import Limits, Priority, RateLimit, TenantLimit
from runtime.values.model import Endpoint
from tests.scheduler.simulation import A, Simulation


def caps(rng):
    return {
        "max_in_flight": rng.choice([None, 1, 2]),
        "requests_per_minute": rng.choice([None, None, 30, 600]),
        "tokens_per_minute": rng.choice([None, None, 6000]),
    }


def eligible(request, now):
    meters = (request.tenant, request.endpoint) if request.endpoint else ()
    reserved_for_it = (
        request.endpoint is request.tenant.reserved_for and request.priority != Priority.IDLE
    )
    if meters and request.tenant.reserved_until > now and not reserved_for_it:
        return False
    return all(meter.opens_at() <= now for meter in meters)


@pytest.mark.parametrize("seed", range(100))
def test_no_limit_is_passed_no_slot_idles_and_nothing_is_left(seed):
    rng = random.Random(seed)
    slots = rng.randint(1, 6)
    tenants = {name: TenantLimit(weight=rng.choice([0.5, 1, 4]), **caps(rng)) for name in "abcd"}
    endpoints = {Endpoint("", name): RateLimit(**caps(rng)) for name in "xyz"}
    limits = tenants | endpoints
    scheduler = Scheduler(Limits(max_concurrency=slots, tenants=tenants))
    now, waiting, running = 0.0, [], []
    starts, paused = defaultdict(list), defaultdict(float)

    def start(request):
        waiting.remove(request)
        running.append(request)
        if request.priority is Priority.IDLE:
            others = [r for r in waiting if r.priority is not Priority.IDLE]
            assert not any(eligible(r, now) for r in others)
        if request.endpoint:
            assert now >= paused[request.endpoint.key]
            starts[request.tenant.key].append(now)
            starts[request.endpoint.key].append(now)

    def settle():
        while request := scheduler.grant(now):
            start(request)
        assert len(running) <= slots
        assert len(running) == slots or not any(eligible(r, now) for r in waiting)
        calls = Counter(m.key for r in running if r.endpoint for m in (r.tenant, r.endpoint))
        assert all(n <= (limits[key].max_in_flight or n) for key, n in calls.items())
        seen = scheduler.statistics()
        assert (seen.running, seen.waiting) == (len(running), len(waiting))

    for _ in range(400):
        step = rng.random()
        if step < 0.45:
            endpoint = rng.choice([None, *endpoints])
            who = rng.choice("abcd"), rng.choice("uv"), rng.choice(list(Priority))
            request = scheduler.ask(now, *who, endpoint, limits.get(endpoint), rng.randrange(200))
            waiting.append(request)
            if request.state is RequestState.RUNNING:
                start(request)
        elif step < 0.7 and running:
            scheduler.end(running.pop(rng.randrange(len(running))), now, succeeded=True)
        elif step < 0.77 and waiting:
            scheduler.end(waiting.pop(rng.randrange(len(waiting))), now)
        elif step < 0.82 and running:
            scheduler.used(rng.choice(running), rng.randrange(400), now)
        elif step < 0.84 and running and (endpoint := running[0].endpoint):
            scheduler.throttled(running[0], 2, now)
            paused[endpoint.key] = now + 2
        else:
            now += rng.expovariate(2)
        settle()

    while running or scheduler.wake_at() < float("inf"):
        if running:
            scheduler.end(running.pop(), now)
        else:
            now = scheduler.wake_at()
        settle()
    assert not waiting
    assert not scheduler.statistics().tenants
    assert not scheduler.statistics().endpoints
    for key, times in starts.items():
        if rate := limits[key].requests_per_minute:
            assert all(b - a >= 60 / rate - 0.01 for a, b in pairwise(times))


@settings(max_examples=40)
@given(
    tenants=st.lists(
        st.tuples(st.sampled_from([0.5, 1, 2, 5]), st.sampled_from([0.3, 1, 3])),
        min_size=2,
        max_size=5,
    ),
    slots=st.sampled_from([1, 2, 7]),
    at_endpoint=st.booleans(),
)
@pytest.mark.slow
def test_shares_of_time_follow_the_weights(tenants, slots, at_endpoint):
    limits = {str(n): TenantLimit(weight=weight) for n, (weight, _) in enumerate(tenants)}
    sim = Simulation(50 if at_endpoint else slots, tenants=limits)
    options = {"endpoint": A, "rate_limit": RateLimit(max_in_flight=slots)} if at_endpoint else {}

    def keep_busy(name, length):
        sim.ask(name, length, then=lambda: keep_busy(name, length), **options)

    for n, (_, length) in enumerate(tenants):
        for _ in range(10):
            keep_busy(str(n), length)
    sim.run(700 / slots)
    total = sum(weight for weight, _ in tenants)
    for n, (weight, length) in enumerate(tenants):
        share = len(sim.starts(str(n))) * length / 700
        assert share == pytest.approx(weight / total, abs=0.04)


def test_shares_of_a_paced_endpoint_follow_the_weights():
    sim = Simulation(50, tenants={"heavy": TenantLimit(weight=3)})
    for tenant in "light", "heavy":
        sim.ask(tenant, 2, endpoint=A, rate_limit=RateLimit(requests_per_minute=120), times=500)
    sim.run(200)
    assert len(sim.starts("heavy")) / len(sim.starts("light")) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_no_work_but_idle_starves_under_endless_urgent_load(seed):
    rng = random.Random(seed)
    sim = Simulation(rng.randint(1, 4))
    places = [{}] + [
        {"endpoint": Endpoint("", name), "rate_limit": RateLimit(max_in_flight=rng.randint(1, 3))}
        for name in "xy"
    ]

    def press(tenant, place):
        length = rng.uniform(0.1, 1)
        sim.ask(tenant, length, priority=Priority.HIGH, then=lambda: press(tenant, place), **place)

    for tenant in "abc":
        for place in places * 5:
            press(tenant, place)
    meek = [
        sim.ask(tenant, priority=priority, **place)
        for tenant in "abc"
        for place in places
        for priority in (Priority.LOW, Priority.MEDIUM)
    ]
    sim.run(200)
    assert all(request.state is RequestState.ENDED for request in meek)
