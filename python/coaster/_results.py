"""What comes back: a task's result, or an exception."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Result:
    """How a task ended, with the fields of `coaster results`."""

    id: int
    name: str | None
    command: str
    state: str
    exit_code: int | None
    signal: int | None
    error: str | None
    warning: str | None
    attempts: int
    site: str | None
    job_id: str | None
    host: str | None
    duration: float | None
    cpu_seconds: float | None
    max_rss_bytes: int | None
    stdout: str
    stderr: str


def result_of(row: dict[str, Any]) -> Result:
    return Result(**{field.name: row[field.name] for field in fields(Result)})


class Error(Exception):
    """The base of Coaster's own exceptions."""


class RefusedError(Error, ValueError):
    """The task was not taken, since it is malformed or fits no site."""


class ServiceError(Error):
    """The service could not start, or has ended."""


class TaskError(Error):
    """A command failed, or a call ended with no exception of its own to raise."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised on a node."""


def task_error(row: dict[str, Any], what: str) -> TaskError:
    last = (row["stderr"] or "").strip().splitlines()[-5:]
    stderr = "".join(f"\n  stderr: {line}" for line in last)
    label = row["name"] or row["command"][:60]
    place = f" on {row['host']}" if row["host"] else ""
    return TaskError(f"task {row['id']} ({label}){place}: {what}{stderr}", result_of(row))
