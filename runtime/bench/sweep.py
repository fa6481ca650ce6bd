"""Search for the highest load that keeps a latency target. No I/O."""

from collections.abc import Mapping

from runtime.bench.results import Step

_CLOSE_ENOUGH = 1.15
_FAILURES_ALLOWED = 0.01


def keeps_target(step: Step, latency: float, faults: float) -> bool:
    """A refusal is quick, so a step that sheds its load must not pass for a fast one."""
    p95 = step.percentile("first_token", "95")
    allowed = (_FAILURES_ALLOWED + faults) * (step.completed + step.failed)
    return step.completed > 0 and p95 is not None and p95 <= latency and step.failed <= allowed


def next_level(tried: Mapping[float, bool], ceiling: float) -> float | None:
    """Return the next load to try, or None when the search is over.

    The load doubles until it misses the target, or halves until it meets it. Then the search
    narrows the gap between the two.
    """
    kept = max((level for level, ok in tried.items() if ok), default=None)
    missed = min((level for level, ok in tried.items() if not ok), default=None)
    if missed is None:
        level = min(2 * max(tried), ceiling)
    elif kept is None:
        level = missed // 2
    elif missed > kept * _CLOSE_ENOUGH and kept < (kept + missed) // 2:
        level = (kept + missed) // 2
    else:
        return None
    return level if level > 0 and level not in tried else None
