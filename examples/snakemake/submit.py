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


def main() -> int:
    service = os.environ.get("COASTER_SERVICE", "coaster-service")
    task = json.dumps(task_of(Path(sys.argv[-1]).read_text(encoding="utf-8")))
    deadline = time.monotonic() + RESTART_SECONDS
    while True:
        submit = subprocess.run(
            ["coaster", "submit", "--dir", service, "--jsonl", "-"],
            input=task.encode(),
            stderr=subprocess.PIPE,
            check=False,
        )
        is_restarting = any(words in submit.stderr for words in RESTARTING)
        if not is_restarting or time.monotonic() > deadline:
            sys.stderr.buffer.write(submit.stderr)
            return submit.returncode
        time.sleep(1)


if __name__ == "__main__":
    sys.exit(main())
