"""Runs a job of two tasks, one that fails and one that is cancelled."""

from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig

config = SlurmExecutorConfig(queue_polling_interval=1, work_directory=Path.cwd() / "psij")
executor = JobExecutor.get_instance("slurm", config=config)


def submit(line: str, tasks: int = 1) -> Job:
    spec = JobSpec("/bin/sh", ["-c", line], directory=Path.cwd(), launcher="srun")
    spec.resources = ResourceSpecV1(process_count=tasks)
    job = Job(spec)
    executor.submit(job)
    return job


jobs = [
    submit("touch rank.$SLURM_PROCID", tasks=2),
    submit("exit 3"),
    submit("sleep 600"),
]
jobs[2].wait(target_states=[JobState.ACTIVE])
jobs[2].cancel()
for job in jobs:
    job.wait()
print(
    *(job.status.state for job in jobs),
    jobs[1].status.exit_code,
    len(list(Path().glob("rank.*"))),
)
