"""The futures of one connection. Each is settled once, by whoever takes it out of `pending`."""

from __future__ import annotations

import concurrent.futures
import itertools
import os
import queue
import sys
import threading
from contextlib import suppress
from typing import Any, TypeVar

from . import _calls
from ._connection import Connection, Message, log
from ._results import RefusedError, ServiceError, result_of, task_error

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """It never counts as running, and so can be cancelled until it has ended."""

    #: The task's id in the run, once the service has taken it.
    task_id: int | None = None

    def __init__(self, ledger: Ledger, is_call: bool) -> None:
        super().__init__()
        self._ledger, self._is_call = ledger, is_call
        self._key = next(ledger.keys)
        self._file: str | None = None

    def cancel(self) -> bool:
        """Also stops the task if it runs, and cancels those that come after it."""
        if self._ledger.pending.pop(self._key, None) is None:
            return self.cancelled()
        self._ledger.connection.send({"request": "cancel", "keys": [self._key]})
        self._mark_cancelled()
        return True

    def _mark_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()

    def _settle(self, row: dict[str, Any], value: str | None) -> None:
        if self._file:
            with suppress(OSError):
                os.remove(self._file)
        if row["state"] == "cancelled" and not row["error"]:
            return self._mark_cancelled()
        try:
            result = self._outcome(row, value)
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)

    def _outcome(self, row: dict[str, Any], value: str | None) -> Any:
        if row["warning"]:
            log.warning("coaster: task %s: %s", row["id"], row["warning"])
        if self._is_call:
            if row["stdout"] or row["stderr"]:
                with suppress(Exception):
                    print(end=row["stdout"] or "")
                    if row["state"] == "done":
                        print(end=row["stderr"] or "", file=sys.stderr)
            return _calls.outcome(row, value)
        if row["state"] != "done":
            raise task_error(row, row["error"])
        if row["stdout"] is None or row["stderr"] is None:
            raise task_error(row, "its output is lost from the run's output.log")
        return result_of(row)


class Ledger:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.encoder = _calls.Encoder(connection.ready["run"], connection.ready["shares_files"])
        # That of the service's client, which a task has unless it says.
        self.directory = os.getcwd()
        self.pid = os.getpid()
        self.keys = itertools.count(1)
        self.pending: dict[int, Future[Any]] = {}
        self._lock = threading.RLock()
        self._is_closing = False
        self._end: str | None = None
        self._askers: list[queue.SimpleQueue[Message | ServiceError]] = []
        connection.listen(self._on_event, self._on_end)

    def check_open(self) -> None:
        if os.getpid() != self.pid:
            raise RuntimeError("an executor does not survive a fork; make one in this process")
        if self._is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._end is not None:
            raise ServiceError(self._end)

    def submit(self, future: Future[Any], request: Message) -> None:
        with self._lock:
            self.check_open()
            self.pending[future._key] = future
            try:
                self.connection.send({"request": "submit", "key": future._key, **request})
            except RefusedError as error:
                self.pending.pop(future._key, None)
                future.set_exception(error)
            except BaseException:
                self.pending.pop(future._key, None)
                raise

    def status(self) -> Message:
        if threading.current_thread() is self.connection.reader:
            raise RuntimeError("a future's callback cannot wait for the service")
        answers: queue.SimpleQueue[Message | ServiceError] = queue.SimpleQueue()
        with self._lock:
            self.check_open()
            self._askers.append(answers)
            self.connection.send({"request": "status"})
        if isinstance(answer := answers.get(), ServiceError):
            raise answer
        return answer

    def close(self, cancel: bool) -> None:
        with self._lock:
            self._is_closing = True
            self.connection.send({"request": "close", "cancel": cancel})
        if cancel:
            for future in self._take_all():
                future._mark_cancelled()

    def _take_all(self) -> list[Future[Any]]:
        taken = (self.pending.pop(key, None) for key in list(self.pending))
        return [future for future in taken if future]

    def _on_event(self, event: Message) -> None:
        kind = event["event"]
        if kind == "accepted" and (future := self.pending.get(event["key"])):
            future.task_id = event["id"]
        elif kind == "ended" and (future := self.pending.pop(event["key"], None)):
            future._settle(event["result"], event["value"])
        elif kind == "refused" and (future := self.pending.pop(event["key"], None)):
            future.set_exception(RefusedError(event["message"]))
        elif kind == "status":
            self._askers.pop(0).put(event["status"])
        elif kind == "message":
            log.warning("coaster: %s", event["message"])

    def _on_end(self, reason: str) -> None:
        with self._lock:
            self._end = reason
        for future in self._take_all():
            future.set_exception(ServiceError(reason))
        for answers in self._askers:
            answers.put(ServiceError(reason))
        self.encoder.clear_away()
