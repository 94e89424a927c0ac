"""Squares numbers in one of Parsl's own pilots, which is a job here."""

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


def square(number: int) -> int:
    return number * number


if __name__ == "__main__":
    provider = SlurmProvider(launcher=SrunLauncher(), walltime="10:00:00")
    executor = HighThroughputExecutor(provider=provider, max_workers_per_node=2)
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
        futures = [parsl.python_app(square)(number) for number in range(1, 5)]
        print(sum(future.result() for future in futures))
