import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.run import report, simulate

MIX = {
    *("ask", "retry", "repeat", "append", "save_then_ask", "attach", "cancel", "leave", "delete"),
    *("eviction", "work", "stuck tool", "refusal", "cut stream", "failed call"),
    *("slow storage", "failed commit", "uncertain commit", "late commit", "failed read"),
    *("crash", "restart", "pause", "outage", "RequestCancel", "RunMovedCut", "ProposeSummary"),
    *("adopted", "handed_over", "given_up", "on_resume", "reconnect", "look", "kill", "format 1"),
    *("waited", "decided", "outvoted", "expired", "pay", "replace", "KeepEffects", "merged"),
    *("feed", "feed dropped", "feed resumes", "change created", "change deleted", "change reset"),
    "step",
}


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (100, 200))]
)
def test_every_guarantee_holds_under_every_kind_of_fault(first):
    tally = Counter()
    for seed in range(first, first + 100):
        world, violations = simulate(seed)
        assert not violations, report(seed, violations)
        tally += world.tally
    assert not MIX - set(tally)


@pytest.mark.parametrize("seed", [1577, 8916], ids=["repeat", "failed accept"])
def test_a_request_that_meets_a_closing_runtime_breaks_nothing(seed):
    assert simulate(seed)[1] == []


@pytest.mark.slow
def test_a_seed_replays_exactly_whatever_ran_before_it():
    def run(seeds):
        worlds = {seed: simulate(seed)[0] for seed in seeds}
        return {seed: (world.trace, world.records) for seed, world in worlds.items()}

    assert run(range(20)) == run(reversed(range(20)))


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_interpreter():
    def output(hash_seed):
        script = "from tests.simulation.__main__ import replay; list(map(replay, range(15)))"
        return subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            text=True,
        )

    first = output("1")
    assert "Seed 14 passes." in first
    assert first.splitlines() == output("2").splitlines()
