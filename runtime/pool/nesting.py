"""A task that waits for other work of its pool gives up its slot meanwhile.

Otherwise a pool full of such tasks could never run what they wait for.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import anyio

from runtime.pool.job import Job, current_job
from runtime.pool.task import TaskError
from runtime.pool.work import Work

if TYPE_CHECKING:
    from runtime.pool.dispatcher import Dispatcher


def job_of(dispatcher: "Dispatcher") -> Job | None:
    """Return the running task of this pool on whose behalf the caller acts."""
    job = current_job.get()
    return job if job and job.dispatcher is dispatcher and job.slot is not None else None


@asynccontextmanager
async def slot_given_up(job: Job, work: Work | None = None) -> AsyncIterator[None]:
    """Free the slot of `job` while it waits, for `work` or for a model call."""
    if work is not None:
        job.awaiting.append(work)
        if _needs(work, job):
            job.awaiting.remove(work)
            raise TaskError(
                f"{job.name} would wait for work that cannot end before it does. "
                "Break the cycle, or submit that work outside this task's runner."
            )
    job.waits += 1
    if job.slot is not None:
        job.slot.release()
    if job.resumed is not None:
        job.resumed.set()  # Another of its waits may be queued for the slot just withdrawn.
    try:
        yield
    finally:
        job.waits -= 1
        if work is not None:
            job.awaiting.remove(work)
        if not job.waits and job.slot is not None:
            job.resumed = resumed = anyio.Event()
            job.slot = job.claim(job.dispatcher.slots)
            job.slot.request(lambda _: resumed.set())
    if job.resumed is not None:
        await job.resumed.wait()


def _needs(work: Work, job: Job) -> bool:
    seen, unseen = {work}, [work]
    while unseen:
        if (work := unseen.pop()) is job:
            return True
        new = {need for need in work.needs() if not need.done} - seen
        seen |= new
        unseen += new
    return False
