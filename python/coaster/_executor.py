"""`Executor`, and the views of it that ask for other resources."""

from __future__ import annotations

import atexit
import concurrent.futures
import json
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Union, cast

from . import _calls
from ._command import Command
from ._connection import Connection, Message
from ._futures import Future, Ledger
from ._results import RefusedError, Result

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, Self, Unpack

    P = ParamSpec("P")

T = TypeVar("T")
Path = Union[str, "os.PathLike[str]"]
Prerequisite = Union[Future[Any], str, int]
Duration = Union[str, float, timedelta]

# `dask.compute` keeps so many calls out at once, unless `max_workers` says.
CALLS_FOR_DASK = 10_000


class Options(TypedDict, total=False):
    """The keys of a task. A number is a duration in seconds, or a size in bytes."""

    name: str
    cores: int
    memory: str | int
    memory_limit: str | int
    gpus: float
    time: Duration
    timeout: Duration
    retries: int
    priority: int
    after: Prerequisite | Iterable[Prerequisite]
    after_any: Prerequisite | Iterable[Prerequisite]
    cwd: Path
    env: Mapping[str, object]
    params: Mapping[str, object]
    sites: Sequence[str]
    # These are for commands alone.
    ranks: int
    nodes: int
    inputs: Sequence[Path]
    outputs: Sequence[Path]
    stdin: Path
    stdout: Path
    stderr: Path


def plain(value: object) -> Any:
    """As JSON and TOML have it."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.3f}s"
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (os.PathLike, bytes)):
        return plain(os.fsdecode(value))
    if value is None or isinstance(value, int):
        return value
    # The rest is text to Coaster, which reads numbers from text too. It must be UTF-8.
    return str(value).encode().decode()


class Submitter(concurrent.futures.Executor):
    """Submits to an `Executor`, with some options for every task."""

    def __init__(self, ledger: Ledger, python: Command, workers: int, options: Message) -> None:
        self._ledger, self._python, self._max_workers = ledger, python, workers
        self._options = options
        self._keys = self._translate(options)

    def with_options(self, **options: Unpack[Options]) -> Submitter:
        """The same pool, for calls that ask for these, as in `with_options(cores=4).map(…)`."""
        merged = {**self._options, **options}
        for key in "after", "after_any":
            if isinstance(merged.get(key), Iterator):
                merged[key] = list(merged[key])
        return Submitter(self._ledger, self._python, self._max_workers, merged)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Calls `fn(*args, **kwargs)` on a node."""
        self._ledger.check_open()
        future: Future[T] = Future(self._ledger, is_call=True)
        try:
            function = fn if isinstance(fn, _calls.Function) else _calls.Function(fn)
            call, future._file = self._ledger.encoder.encode(function, (args, kwargs))
        except (pickle.PicklingError, RefusedError) as error:
            future.set_exception(error)
            return future
        task = {"command": self._python.words(), "name": function.name}
        return self._send(future, task, call)

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **keys: Any) -> Iterator[T]:
        """As for any executor. Each item is a task, whatever `chunksize` says."""
        return super().map(cast(Callable[..., T], _calls.Function(fn)), *iterables, **keys)

    def run(self, command: str | Sequence[object], **options: Unpack[Options]) -> Future[Result]:
        """Runs shell text, or a program and its arguments. One that fails raises `TaskError`."""
        future: Future[Result] = Future(self._ledger, is_call=False)
        return self.with_options(**options)._send(future, {"command": plain(command)}, None)

    def _send(self, future: Future[T], task: Message, call: str | None) -> Future[T]:
        own, after = self._keys
        task.update(own)
        if (here := os.getcwd()) != self._ledger.directory:
            task["cwd"] = plain(os.path.join(here, own.get("cwd", "")))
        self._ledger.submit(future, {"task": task, "call": call, **after})
        return future

    def _translate(self, options: Message) -> tuple[Message, Message]:
        """The task's keys, and the request's own for the futures that it comes after."""
        task: Message = {}
        after: Message = {}
        for key, value in options.items():
            if key not in Options.__annotations__:
                known = ", ".join(Options.__annotations__)
                raise TypeError(f"unknown option {key!r}; use one of: {known}")
            if value is None:
                continue
            if key in ("after", "after_any"):
                is_one = isinstance(value, str) or not isinstance(value, Iterable)
                for target in [value] if is_one else value:
                    if isinstance(target, (str, int)):
                        task.setdefault(key, []).append(plain(target))
                    elif isinstance(target, Future) and target._ledger is self._ledger:
                        after.setdefault(f"{key}_keys", []).append(target._key)
                    else:
                        raise TypeError(f"`{key}` takes this pool's futures, names and ids")
            elif key in ("time", "timeout") and not isinstance(value, (str, timedelta)):
                task[key] = f"{value:.3f}s"
            elif key in ("memory", "memory_limit") and not isinstance(value, str):
                task[key] = f"{value}B"
            else:
                task[key] = plain(value)
        return task, after


class Executor(Submitter):
    """Runs functions and commands through pilot jobs.

    `scheduler`, `max_pilots`, `queue` and the other site keys say where. Without any, it reads
    a site file as `coaster run` does, or else uses this machine.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        sites: Path | None = None,
        dir: Path | None = None,
        service: Path | None = None,
        python: Path | None = None,
        **keys: object,
    ) -> None:
        """
        `max_workers` is the most tasks at once, `sites` a site file, and `dir` where to keep the
        run. With `service`, it uses that standing service and starts none. `python` is the
        interpreter on the nodes, if not this one. A task's options hold for all tasks.
        """
        options = {key: keys.pop(key) for key in list(keys) if key in Options.__annotations__}
        named = {"jobs": max_workers, "sites": sites, "dir": dir}
        words = [f"--{name}={plain(value)}" for name, value in named.items() if value is not None]
        for key, value in keys.items():
            if value is not None:
                words.append(f"--set={key}={json.dumps(plain(value), ensure_ascii=False)}")
        if service is not None and words:
            raise TypeError("a standing service keeps its own sites and limits; leave them out")
        words = ["--serve", "--", *words] if service is None else [f"--dir={os.fspath(service)}"]
        ledger = Ledger(Connection(words))
        atexit.register(self._at_exit)
        interpreter = Command(os.fspath(python or sys.executable))
        super().__init__(ledger, interpreter, max_workers or CALLS_FOR_DASK, options)

    @property
    def dir(self) -> str:
        """The run's directory, for `coaster top` and the other commands."""
        return str(self._ledger.connection.ready["run"])

    def status(self) -> dict[str, Any]:
        """What `coaster status --json` says of the run."""
        return self._ledger.status()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends its own service and pilots once the tasks have ended. A standing one goes on."""
        reader = self._ledger.connection.reader
        self._ledger.close(cancel_futures)
        if not wait or threading.current_thread() is reader:
            return
        try:
            reader.join()
        except KeyboardInterrupt:
            self._ledger.close(cancel=True)
            raise
        atexit.unregister(self._at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """After an exception nobody will read the other results, so no pilot is paid for them."""
        self.shutdown(cancel_futures=kind is not None)

    def _at_exit(self) -> None:
        if os.getpid() == self._ledger.pid:
            self.shutdown(cancel_futures=hasattr(sys, "last_value"))
