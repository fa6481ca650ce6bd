"""This process, as the system sees it."""

import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path


def resident_bytes() -> int | None:
    """Memory in use now on Linux, the most so far on other Unixes, and None on Windows."""
    if sys.platform == "win32":
        return None
    if now := resident_bytes_of(os.getpid()):
        return now
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def resident_bytes_of(pid: int) -> int:
    """The memory that another process uses now, or 0 where the system does not tell."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


def allow_many_sockets() -> None:
    """Child processes inherit this."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
