"""A function and its arguments as the text of a call, and what that returns."""

from __future__ import annotations

import base64
import hashlib
import io
import linecache
import marshal
import os
import pickle
import re
import shutil
import tempfile
import types
import uuid
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import cloudpickle

from ._interpreter import ATOMS
from ._results import RefusedError, RemoteTraceback, task_error

# A longer pickle goes through a file, where the nodes share the run's files. Elsewhere a call may
# have this much in all, which is 2 MiB in base64.
LONGEST_FUNCTION = 8 << 10
LONGEST_ARGUMENTS = 64 << 10
MAX_CALL = (3 << 19) - 8


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the names of functions' files for tracebacks, where cloudpickle would drop them."""

    dispatch_table: ClassVar[Mapping[type, Any]] = ChainMap(
        {types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        cloudpickle.Pickler.dispatch_table,
    )


def dumps(thing: object, what: str) -> bytes:
    pickled = io.BytesIO()
    try:
        Pickler(pickled).dump(thing)
    except Exception as error:
        raise pickle.PicklingError(f"cannot pickle {what}: {error}") from error
    return pickled.getvalue()


class Function:
    """One that is pickled, once for all the calls of a `map`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = getattr(function, "func", function)
        name = str(getattr(inner, "__name__", type(inner).__name__))
        self.name = name.encode(errors="replace").decode()
        self.pickled = dumps(function, f"the function {self.name}, or something that it uses")
        self.part: str | None = None


class Encoder:
    def __init__(self, run: str, shares_files: bool) -> None:
        self._folder = os.path.join(run, "coaster-calls", uuid.uuid4().hex)
        self._shares_files = shares_files

    def encode(self, function: Function, arguments: tuple[Any, Any]) -> tuple[str, str | None]:
        """The call, and a file to remove when it has ended."""
        args, kwargs = arguments
        if not kwargs and ATOMS.issuperset(map(type, args)):
            pickled = pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
        else:
            pickled = dumps(arguments, f"the arguments of {function.name}")
        size = len(function.pickled) + len(pickled)
        if size > MAX_CALL and not self._shares_files:
            raise RefusedError(
                f"{function.name} and its arguments take {size / 2**20:.1f} MiB, past the limit "
                "of 1.5 MiB for sites that share no files with this host; pass a file's name"
            )
        if function.part is None:
            name = hashlib.sha256(function.pickled).hexdigest
            function.part = self._part(function.pickled, LONGEST_FUNCTION, name)
        part = self._part(pickled, LONGEST_ARGUMENTS, lambda: uuid.uuid4().hex)
        return f"{function.part}\n{part}", part[1:] if part.startswith("@") else None

    def _part(self, pickled: bytes, longest: int, name: Callable[[], str]) -> str:
        if len(pickled) <= longest or not self._shares_files:
            return base64.b64encode(pickled).decode()
        path = os.path.join(self._folder, name())
        if not os.path.exists(path):
            os.makedirs(self._folder, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                draft.write(pickled)
            os.replace(draft.name, path)
        return f"@{path}"

    def clear_away(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def with_sources(traceback: str) -> str:
    """Adds the lines that the node could not read, such as those of a notebook's cells."""

    def add(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return re.sub(r'  File "(.*)", line (\d+), in .*\n(?!    )', add, traceback).rstrip()


def outcome(row: dict[str, Any], value: str | None) -> Any:
    """Returns what the call returned, or raises what it raised."""
    if row["state"] == "done":
        if not value:
            raise task_error(row, "its result is lost from the run's output.log")
        try:
            return pickle.loads(base64.b64decode(value))
        except Exception as error:
            raise task_error(row, f"cannot unpickle its result here: {error!r}") from error
    try:
        pickled, text = pickle.loads(base64.b64decode(value or ""))
    except Exception:
        raise task_error(row, row["error"]) from None
    raised = None
    with suppress(Exception):
        raised = pickle.loads(pickled)
    # `SystemExit` would end the caller, and asyncio would wait for ever on `StopIteration`.
    if not isinstance(raised, Exception) or isinstance(raised, StopIteration):
        raised = task_error({**row, "stderr": ""}, f"it raised {text.splitlines()[-1]}")
    raise raised from RemoteTraceback(
        f"in task {row['id']} on {row['host']}:\n{with_sources(text)}"
    )
