"""Maps a NumPy function over 10,000 inputs on Slurm, and checks every result."""

import coaster
import numpy as np


def largest_eigenvalue(seed: int) -> float:
    matrix = np.random.default_rng(seed).normal(size=(40, 40))
    return float(np.linalg.eigvalsh(matrix + matrix.T)[-1])


with coaster.Executor(scheduler="slurm", max_pilots=2) as pool:
    found = list(pool.map(largest_eigenvalue, range(10_000)))

right = np.isclose(found, [largest_eigenvalue(seed) for seed in range(10_000)])
print(f"{right.sum()} of {len(found)} results are right")
