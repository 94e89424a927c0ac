#!/usr/bin/env python3
"""Submits a Snakemake job script to the service in $COASTER_SERVICE, and prints its id."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

PROPERTIES = "# properties = "
RESTART_SECONDS = 120
# What `submit` says while the service restarts, and has stored nothing.
RESTARTING = [b"is not running", b"takes no more tasks", b"is owned by process"]
# What it says if the service died in between, and may have stored the task.
UNANSWERED = b"before it answered"


def task_of(script: str) -> "dict[str, Any]":
    """The script's text is the command, since its file may be gone or unseen by the node."""
    lines = script.split("\n")
    header = next(line for line in lines if line.startswith(PROPERTIES))
    properties = json.loads(header[len(PROPERTIES) :])
    wildcards = properties.get("wildcards", {}).values()
    task = {
        "command": "\n".join(line for line in lines if line != header),
        "name": " ".join(map(str, [properties.get("rule", "group"), *wildcards])),
        "cores": max(1, properties.get("threads", 1)),
    }
    resources = properties.get("resources", {})
    for resource, key, unit in [
        ("mem_mb", "memory", "M"),
        ("runtime", "time", "m"),
        ("gpu", "gpus", ""),
    ]:
        # One that is not known yet is text.
        amount = resources.get(resource)
        if isinstance(amount, (int, float)) and amount >= 1:
            task[key] = f"{int(amount)}{unit}"
    return task


def stored_id(service: str, command: str) -> "int | None":
    """A job's command names its attempt and its Snakemake run, so no other task has it."""
    listing = subprocess.run(["coaster", "results", service], stdout=subprocess.PIPE, check=True)
    rows = map(json.loads, listing.stdout.splitlines())
    return next((row["id"] for row in rows if row["command"] == command), None)


def main() -> int:
    service = os.environ.get("COASTER_SERVICE", "coaster-service")
    task = task_of(Path(sys.argv[-1]).read_text(encoding="utf-8"))
    deadline = time.monotonic() + RESTART_SECONDS
    while True:
        submit = subprocess.run(
            ["coaster", "submit", "--dir", service, "--jsonl", "-"],
            input=json.dumps(task).encode(),
            stderr=subprocess.PIPE,
            check=False,
        )
        if UNANSWERED in submit.stderr and (found := stored_id(service, task["command"])):
            print(found)
            return 0
        is_restarting = any(words in submit.stderr for words in [*RESTARTING, UNANSWERED])
        if not is_restarting or time.monotonic() > deadline:
            sys.stderr.buffer.write(submit.stderr)
            return submit.returncode
        time.sleep(1)


if __name__ == "__main__":
    sys.exit(main())
