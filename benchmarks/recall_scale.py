"""Search one session of 10,000 messages, alone in SQLite and among another tenant's million."""

import argparse
import random
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from statistics import median

import anyio

from runtime import Agent, open_runtime
from runtime.testing import ScriptedModel

SIZE = 10_000
WORDS = [f"w{n}" for n in range(20_000)]
ZIPF = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def sentence(rng, length):
    return " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=length))


def opened(path):
    return open_runtime(Agent(ScriptedModel()), storage=f"sqlite:///{path}")


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def crowd(path, copies):
    """Copy the session for another tenant, so every search has as many rivals as can be."""
    with closing(sqlite3.connect(path)) as db, db:
        for table, column in (
            ("sessions", "id"),
            ("turns", "session_id"),
            ("messages", "session_id"),
        ):
            db.execute(f"CREATE TEMP TABLE copy AS SELECT * FROM runtime_{table}")
            for number in range(1, copies + 1):
                db.execute(f"UPDATE copy SET {column} = ?", [number])
                if table == "sessions":
                    db.execute("UPDATE copy SET path = ?", [f"rival\x1fu\x1fdefault\x1f{number}"])
                db.execute(f"INSERT INTO runtime_{table} SELECT * FROM copy")
            db.execute("DROP TABLE copy")


async def measure(path, queries):
    """In a fresh runtime: the seconds of each search, the hits, and the memory taken."""
    async with opened(path) as rt:
        me, seconds, hits, before = rt.scope("acme", "u"), [], [], resident()
        for query in queries:
            began = time.perf_counter()
            hits.append(await me.search(query, conversation="chat"))
            seconds.append(time.perf_counter() - began)
        return seconds, hits, resident() - before


async def main(folder, messages, runs):
    rng, alone, crowded = random.Random(0), folder / "alone.db", folder / "crowded.db"
    async with opened(alone) as rt:
        for _ in range(SIZE // 100):
            said = [{"role": r, "content": sentence(rng, 25)} for r in ("user", "assistant") * 50]
            await rt.scope("acme", "u").session("chat").append(said)
    shutil.copy(alone, crowded)
    crowd(crowded, messages // SIZE)

    queries = [sentence(rng, 6) for _ in range(11)]
    results = {alone: [], crowded: []}
    for _ in range(runs):
        for path, measured in results.items():
            measured.append(await measure(path, queries))
    for path, measured in results.items():
        first = median(seconds[0] for seconds, _, _ in measured)
        later = median(each for seconds, _, _ in measured for each in seconds[1:])
        print(f"{path.stem}: first search {first * 1000:.0f} ms, later ones {later * 1000:.1f} ms")
    print(f"The same hits in both: {results[alone][0][1] == results[crowded][0][1]}")
    print(
        f"Resident memory a passage, after the first run: {results[alone][0][2] / SIZE:.0f} bytes"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, Path(folder), arguments.messages, arguments.runs)
