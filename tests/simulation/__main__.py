"""Run many seeds of the simulation, or replay one with its trace."""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.run import report, simulate


def replay(seed):
    world, violations = simulate(seed)
    for at, *event in world.trace:
        print(f"{at:8.3f}", *event)
    print(report(seed, violations) or f"Seed {seed} passes.")
    return bool(violations)


def judge(seed):
    return report(seed, simulate(seed)[1])


def sweep(seeds, jobs):
    began, failed = time.monotonic(), 0
    with ProcessPoolExecutor(jobs) as pool:
        for text in filter(None, pool.map(judge, seeds, chunksize=25)):
            print(text, flush=True)
            failed += 1
    seconds = time.monotonic() - began
    print(f"{failed} of {len(seeds)} seeds failed, in {seconds:.1f} s.")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--seed", type=int, help="replay this seed, and print what happens")
    which.add_argument("--seeds", type=int, default=300, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    options = parser.parse_args()
    if options.seed is not None:
        return replay(options.seed)
    return sweep(range(options.first, options.first + options.seeds), options.jobs)


if __name__ == "__main__":
    sys.exit(main())
