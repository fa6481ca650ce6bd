"""Runs short, stateless tasks in the slots that `runtime.scheduler` gives out.

task.py defines `@task`, and pool.py and handle.py are what a caller holds. job.py takes one call
from its submission to its end, using what dispatcher.py shares between all jobs. execution.py is
the task's own side of a run, which threads.py and processes.py start away from the event loop.
"""
