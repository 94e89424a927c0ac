"""A `coaster api` process, with a thread for each direction."""

from __future__ import annotations

import json
import logging
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import IO, Any, cast

from ._results import RefusedError, ServiceError

Message = dict[str, Any]
log = logging.getLogger("coaster")

LONGEST_REQUEST = 4 << 20
to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
from_json = json.JSONDecoder().raw_decode


def find_program() -> str:
    """That of this package goes before any on PATH, where its own folder need not be."""
    if named := os.environ.get("COASTER"):
        return named
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("coaster-hpc") or []:
            if file.name == "coaster":
                return os.path.abspath(str(file.locate()))
    return shutil.which("coaster") or "coaster"


class Connection:
    def __init__(self, options: list[str]) -> None:
        """Returns once the service takes tasks."""
        self._stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._stderr_read = 0
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._has_own_service = "--serve" in options
        command = [find_program(), "api", "--api-version=1", *options]
        try:
            # In a session of its own, so that Ctrl-C in a notebook ends only the cell.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                bufsize=1 << 20,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise ServiceError(f"cannot run {command[0]}: {error.strerror}") from None
        self._requests = cast(IO[bytes], self._process.stdin)
        self._events = cast(IO[bytes], self._process.stdout)
        try:
            self.ready: Message = json.loads(self._events.readline() or "{}")
            if self.ready.get("event") != "ready":
                raise ServiceError(self._last_words(self.ready))
        except BaseException:
            for file in self._requests, self._events, self._stderr:
                file.close()
            raise
        if notes := self._new_stderr():
            log.warning("%s", notes)

    def listen(self, on_event: Callable[[Message], None], on_end: Callable[[str], None]) -> None:
        """Both are called on one other thread, and `on_end` exactly once, with the reason."""
        self.reader = threading.Thread(
            target=self._read, args=(on_event, on_end), name="coaster-events", daemon=True
        )
        self.reader.start()
        threading.Thread(target=self._write, name="coaster-requests", daemon=True).start()

    def send(self, request: Message) -> None:
        """It never blocks, so a future's callback may submit."""
        line = to_json(request)
        if len(line) + 1 >= LONGEST_REQUEST:
            raise RefusedError(f"the task takes {len(line) / 2**20:.1f} MiB, past the limit of 4")
        self._lines.put(line)

    def _write(self) -> None:
        with suppress(OSError), self._requests:
            while (line := self._lines.get()) is not None:
                self._requests.write(f"{line}\n".encode())
                if self._lines.empty():
                    self._requests.flush()

    def _read(self, on_event: Callable[[Message], None], on_end: Callable[[str], None]) -> None:
        reason = "the client's own thread failed"
        try:
            event: Message = {}
            for line in self._events:
                if line.endswith(b"\n"):
                    event, _ = from_json(line.decode())
                    on_event(event)
            reason = self._last_words(event)
        finally:
            self._lines.put(None)
            self._events.close()
            self._stderr.close()
            on_end(reason)
        if event.get("event") != "closed" and self._has_own_service:
            # Nobody else would end it.
            cancel = [find_program(), "cancel", self.ready["run"]]
            subprocess.run(cancel, capture_output=True, check=False)

    def _new_stderr(self) -> str:
        self._stderr.seek(self._stderr_read)
        text = self._stderr.read()
        self._stderr_read = self._stderr.tell()
        return text.strip()

    def _last_words(self, event: Message) -> str:
        code, stderr = self._process.wait(), self._new_stderr()
        if event.get("event") != "closed":
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            return stderr.replace("coaster: error: ", "") or f"`coaster api` {how}"
        if stderr:
            log.warning("%s", stderr)
        return str(event["error"]["message"]) if event["error"] else "the executor was shut down"
