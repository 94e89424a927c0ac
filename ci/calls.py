"""No-op calls a second on two slots: Coaster beside Parsl and Dask, in turn. See docs/performance.md.

Exits 1 unless Coaster's median is 5 times Parsl's, and no less than Dask's.
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

SLOTS, CALLS, ROUNDS = 2, 10_000, 5


def nothing(number: int) -> int:
    return number


def rate(calls: Callable[[range], list[int]]) -> float:
    """Of calls whose results have all come back, once the workers are warm."""
    calls(range(-200, 0))
    start = time.perf_counter()
    if calls(range(CALLS)) != list(range(CALLS)):
        sys.exit("a result is wrong")
    return CALLS / (time.perf_counter() - start)


def one_by_one(submit: Callable[[int], Any]) -> Callable[[range], list[int]]:
    return lambda numbers: [future.result() for future in [submit(n) for n in numbers]]


def with_coaster() -> float:
    import coaster

    with coaster.Executor(SLOTS) as pool:
        return rate(one_by_one(lambda n: pool.submit(nothing, n)))


def with_parsl() -> float:
    import parsl

    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=SLOTS, cores_per_worker=0.01
    )
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
        return rate(one_by_one(parsl.python_app(nothing)))


def with_dask() -> float:
    """By `map` and `gather`, which are its fastest way."""
    from distributed import Client

    quiet = {"dashboard_address": None, "silence_logs": logging.ERROR}
    with Client(n_workers=SLOTS, threads_per_worker=1, **quiet) as client:
        return rate(lambda numbers: list(client.gather(client.map(nothing, numbers))))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        rounds = [(with_coaster(), with_parsl(), with_dask()) for _ in range(ROUNDS)]
    for name, rates in zip(["Coaster", "Parsl", "Dask"], zip(*rounds)):
        print(f"{name}: {statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})")
    is_met = True
    for name, column, aim in ("Parsl", 1, 5), ("Dask", 2, 1):
        ratios = [rates[0] / rates[column] for rates in rounds]
        median = statistics.median(ratios)
        print(f"Over {name}: {median:.1f} ({min(ratios):.1f} to {max(ratios):.1f}); aim {aim}")
        is_met &= median >= aim
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
