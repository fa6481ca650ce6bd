"""The runs as a Markdown table."""

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.harness import spread

_BASES = {"aiohttp": "CPU against bare aiohttp", "fast": "CPU against `fast`"}


def table(results):
    """`results` has each contender's runs, one a round. Ratios are taken within a round."""
    bases = [name for name in _BASES if name in results]
    head = ["Contender", "History", "CPU a turn, ms", *map(_BASES.get, bases), "Whole run, s"]
    rows = [head, ["---"] * len(head)]
    for name, runs in results.items():
        cpu, wall = (spread([run[key] for run in runs]) for key in ("cpu_ms", "wall_s"))
        ratios = ["1" if base == name else _ratio(runs, results[base]) for base in bases]
        contender = CONTENDERS[name]
        rows.append([contender.label, contender.storage or "none", cpu, *ratios, wall])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def versions(results):
    return "\n".join(
        f"- {CONTENDERS[name].label}: " + ", ".join(map(" ".join, runs[0]["versions"].items()))
        for name, runs in results.items()
    )


def _ratio(runs, base):
    return spread([run["cpu_ms"] / other["cpu_ms"] for run, other in zip(runs, base, strict=True)])
