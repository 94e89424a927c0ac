"""Squares numbers on two of Dask's workers, which are jobs here."""

from dask_jobqueue import SLURMCluster
from distributed import Client


def square(number: int) -> int:
    return number * number


if __name__ == "__main__":
    options = {"dashboard_address": None}
    with SLURMCluster(
        cores=1, memory="1GB", walltime="10:00:00", scheduler_options=options
    ) as pool:
        pool.scale(jobs=2)
        with Client(pool) as client:
            client.wait_for_workers(2)
            print(sum(client.gather(client.map(square, range(1, 5)))))
