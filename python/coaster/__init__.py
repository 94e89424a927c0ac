"""Runs many short Python calls and commands on a batch cluster, through a few pilot jobs.

>>> with coaster.Executor(scheduler="slurm", max_pilots=4) as pool:
...     squares = list(pool.map(square, range(1000)))
"""

from ._executor import Executor, Submitter
from ._futures import Future
from ._results import Error, RefusedError, Result, ServiceError, TaskError

__all__ = [
    "Error",
    "Executor",
    "Future",
    "RefusedError",
    "Result",
    "ServiceError",
    "Submitter",
    "TaskError",
]
