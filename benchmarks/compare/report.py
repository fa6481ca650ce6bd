"""Print the record of a run as Markdown, and draw it."""

import argparse
import json
from operator import sub, truediv
from pathlib import Path
from statistics import median

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.plot import plot

_HEAD = (
    "Row",
    "Rounds",
    "CPU a turn, ms: loop / all",
    "Loop, times bare",
    "All, times bare",
    "Late, ms: p50 / p99",
    "Added to p50, ms",
    "Added to p99, ms",
)


def markdown(record):
    results = record["results"]
    rows = [_HEAD, ["---"] * len(_HEAD), *(_row(name, results) for name in results)]
    return "\n".join(
        [
            f"Median (least to most) on {record['settings']['loop']}. {record['machine']}.\n",
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            *(_versions(name, runs[0]) for name, runs in results.items()),
        ]
    )


def _row(name, results):
    contender, runs = CONTENDERS[name], results[name]

    def medians(*keys):
        return " / ".join(f"{median(run[key] for run in runs):,.1f}" for key in keys)

    def against_bare(key, compare, digits):
        """Compare within each round, since the machine's speed drifts between them."""
        pairs = zip(runs, results[contender.base][: len(runs)], strict=True)
        values = [compare(run[key], bare[key]) for run, bare in pairs]
        middle, least, most = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
        return middle if least == most else f"{middle} ({least} to {most})"

    return [
        contender.label,
        str(len(runs)),
        medians("loop_ms", "cpu_ms"),
        against_bare("loop_ms", truediv, 2),
        against_bare("cpu_ms", truediv, 2),
        medians("p50_ms", "p99_ms"),
        against_bare("p50_ms", sub, 1),
        against_bare("p99_ms", sub, 1),
    ]


def _versions(name, run):
    return f"- {CONTENDERS[name].label}: " + ", ".join(map(" ".join, run["versions"].items()))


def main():
    options = argparse.ArgumentParser("python -m benchmarks.compare.report", description=__doc__)
    options.add_argument("record", type=Path, help="the file that `--json` wrote")
    options.add_argument("--plot", type=Path, metavar="FILE", help="write an SVG bar plot here")
    args = options.parse_args()
    record = json.loads(args.record.read_text(encoding="utf-8"))
    print(markdown(record))
    if args.plot:
        args.plot.write_text(plot(record), encoding="utf-8")


if __name__ == "__main__":
    main()
