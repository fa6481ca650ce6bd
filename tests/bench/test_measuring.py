import math
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.bench import generator, step
from runtime.bench.checks import Checker
from runtime.bench.histogram import Histogram
from runtime.bench.plan import Load
from runtime.bench.scripted import CpuPressure
from runtime.bench.step import bottlenecks
from runtime.bench.sweep import keeps_target, next_level


@given(st.lists(st.floats(1e-6, 1e4), min_size=1), st.sampled_from([10, 50, 95, 100]))
def test_a_percentile_is_within_a_hundredth(samples, rank):
    histogram = Histogram()
    for sample in samples:
        histogram.add(sample)
    true = sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]
    assert true * (1 - 1e-9) <= histogram.percentile(rank) <= true * 1.0101


class Slow:
    """A target that takes 4 s for each turn."""

    def __init__(self):
        self.starts = []

    async def ask(self, own, text, hear, restart):
        self.starts.append(anyio.current_time())
        await anyio.sleep(4)
        hear("Hi")


async def generate(monkeypatch, load):
    monkeypatch.setattr(generator, "time", SimpleNamespace(monotonic=anyio.current_time))
    target = Slow()
    made = generator.LoadGenerator(load, target, Checker(50, None))
    await made.run()
    assert made.held_back == (4 if load.rate else 0)
    return target.starts, made.latencies["first_token"].percentile(100)


@pytest.mark.trio
async def test_with_a_rate_latency_counts_from_the_planned_start(monkeypatch, autojump_clock):
    starts, worst = await generate(monkeypatch, Load(2, 3, 1, 0, 50, None, rate=1))
    assert starts == [0, 1, 4, 5, 8, 9]
    assert worst == 8  # Planned for 4 s, begun at 8 s and answered at 12 s.


@pytest.mark.trio
async def test_a_fixed_concurrency_is_kept(monkeypatch, autojump_clock):
    starts, worst = await generate(monkeypatch, Load(4, 2, 1, 0, 50, concurrency=2, rate=None))
    assert (starts, worst) == ([0, 0, 4, 4, 8, 8, 12, 12], 4)


@given(start=st.integers(1, 500), capacity=st.integers(0, 20000))
def test_a_sweep_ends_close_under_the_capacity(start, capacity):
    tried, level, ceiling = {}, start, 32 * start
    while level is not None:
        assert level <= ceiling
        assert len(tried) < 15
        tried[level] = level <= capacity
        level = next_level(tried, ceiling)
    best = max((level for level, kept in tried.items() if kept), default=0)
    assert best * 1.15 >= min(capacity, ceiling)


@pytest.mark.parametrize(
    ("p95", "failed", "faults", "kept"),
    [(1, 0, 0, True), (1.1, 0, 0, False), (1, 10, 0, False), (1, 10, 0.1, True)],
)
def test_a_step_that_is_slow_or_sheds_load_misses_the_target(p95, failed, faults, kept):
    found = SimpleNamespace(completed=100, failed=failed, percentile=lambda *_: p95)
    assert keeps_target(found, 1, faults) is kept


def test_a_strained_generator_or_model_is_named():
    idle, busy, starved = CpuPressure(1, 0.1), CpuPressure(9.5, 0), CpuPressure(3, 5)
    assert not list(bottlenecks(10, idle, idle, False))
    for strain in (busy, starved):
        (warning,) = bottlenecks(10, strain, idle, False)
        assert warning.startswith("The load generator")
        (warning,) = bottlenecks(10, idle, strain, False)
        assert warning.startswith("The scripted model")


@pytest.mark.parametrize(
    ("end", "expected"), [(1.5, [(1, 10), (1.5, 30)]), (1.0625, [(1.0625, 25 / 1.0625)])]
)
def test_the_timeline_counts_the_last_turns_and_makes_no_spike_of_them(end, expected, monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, end]).__next__, process_time=lambda: 0)
    monkeypatch.setattr(step, "time", clock)
    load = Load(1, 25, 1, 0, 50, concurrency=1, rate=None)
    made = generator.LoadGenerator(load, Slow(), Checker(50, None))
    sampler = step._Sampler(load, made, None)
    made.completed = 10
    made.recent_first_tokens.add(0.5)
    sampler._sample(1)
    made.completed = 25
    assert sampler.finish() == end
    assert [(each.at, each.turns_per_second) for each in sampler.timeline] == expected
    assert sampler.timeline[0].first_token_p95 == 0.5
