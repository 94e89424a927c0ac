"""Squares numbers as a job array, and has a job of two tasks and one that requeues itself."""

import os
import signal
import time
from typing import Any

import submitit


def square(number: int) -> int:
    return number * number


def rank() -> int:
    return int(submitit.JobEnvironment().global_rank)


class Resumable:
    """It is warned on its first run, as before a time limit, and so saves itself and runs again."""

    def __call__(self, runs: int = 1) -> int:
        if runs == 1:
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(600)
        return runs

    def checkpoint(self, runs: int = 1) -> Any:
        return submitit.helpers.DelayedSubmission(self, runs + 1)


executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
executor.update_parameters(timeout_min=600, mem_gb=0.5, slurm_array_parallelism=2)
squares = executor.map_array(square, range(1, 5))
resumed = executor.submit(Resumable())
executor.update_parameters(tasks_per_node=2)
ranks = executor.submit(rank)
print(sum(job.result() for job in squares), resumed.result(), ranks.results())
