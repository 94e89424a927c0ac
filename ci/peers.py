"""Prints the seconds that a Python peer takes for COUNT runs of a command, its start-up aside.

Usage: peers.py parsl|hyperqueue COUNT SLOTS WORD...
"""

import sys
import time


def with_parsl(count: int, slots: int, words: list[str]) -> float:
    import parsl

    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=slots, cores_per_worker=0.01
    )

    def command(line: str) -> str:
        return line

    task = parsl.bash_app(command)
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
        task("true").result()
        start = time.perf_counter()
        for future in [task(" ".join(words)) for _ in range(count)]:
            future.result()
        return time.perf_counter() - start


def with_hyperqueue(count: int, slots: int, words: list[str]) -> float:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
        client, job = cluster.client(), Job()
        for _ in range(count):
            job.program(words, stdout=None, stderr=None)
        start = time.perf_counter()
        client.wait_for_jobs([client.submit(job)])
        return time.perf_counter() - start


if __name__ == "__main__":
    peer = {"parsl": with_parsl, "hyperqueue": with_hyperqueue}[sys.argv[1]]
    print(peer(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
