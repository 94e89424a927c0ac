"""What runs on a node: one call after another, by the protocol in docs/api.md."""

from __future__ import annotations

import base64
import functools
import os
import pickle
import resource
import sys
import time
import traceback
from contextlib import suppress

import cloudpickle

MAX_RESULT = 96 << 20
# These need no cloudpickle, which is slower.
ATOMS = frozenset([int, float, bool, str, bytes, type(None)])
# NFS may show a new file late.
LATENESS = 10.0


def load(part: str) -> bytes:
    """A part of a call is a pickle in base64, or `@` and the path of one."""
    if not part.startswith("@"):
        return base64.b64decode(part)
    deadline = time.monotonic() + LATENESS
    while not os.path.exists(part[1:]) and time.monotonic() < deadline:
        with suppress(OSError):
            os.listdir(os.path.dirname(part[1:]))
        time.sleep(0.1)
    with open(part[1:], "rb") as file:
        return file.read()


load_function = functools.lru_cache(maxsize=4)(load)


def call(text: str) -> bytes:
    function_part, arguments_part = text.split("\n")
    # Each call gets a fresh copy, or its result could depend on which others its slot has run.
    function = pickle.loads(load_function(function_part))
    args, kwargs = pickle.loads(load(arguments_part))
    result = function(*args, **kwargs)
    try:
        pickled: bytes = (pickle if type(result) in ATOMS else cloudpickle).dumps(result)
    except Exception as error:
        raise pickle.PicklingError(f"cannot pickle the call's result: {error}") from None
    if len(pickled) > MAX_RESULT:
        raise ValueError(
            f"the call's result takes {len(pickled) / 2**20:.1f} MiB, past the limit of "
            f"{MAX_RESULT >> 20} MiB; have it write a file and return the name"
        )
    return pickled


def describe(error: BaseException) -> bytes:
    """The exception is pickled apart, so that its traceback arrives whatever becomes of it."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))[-(1 << 20) :]
    with suppress(Exception):
        print(text, end="", file=sys.stderr)
    pickled = b""
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return pickle.dumps((pickled if len(pickled) < MAX_RESULT // 2 else b"", text))


def usage() -> tuple[float, int]:
    """Processor seconds so far, and the peak memory in bytes."""
    own = resource.getrusage(resource.RUSAGE_SELF)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime, own.ru_maxrss << 10


def main() -> None:
    # The socket moves out of the way of whatever a call reads or starts.
    with open(os.dup(0), "rb") as requests, open(os.dup(0), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        del sys.argv[1:]
        any_error = suppress(Exception)
        sizes, page = os.open("/proc/self/statm", os.O_RDONLY), resource.getpagesize()
        pid, directory, cpu_before, peak_before = os.getpid(), os.getcwd(), 0.0, 0
        while header := requests.readline():
            task, attempt, slot, length = header.decode().split()
            text = requests.read(int(length)).decode()
            os.environ["COASTER_TASK_ID"], os.environ["COASTER_ATTEMPT"] = task, attempt
            os.environ["COASTER_SLOT"] = slot
            try:
                os.chdir(directory)
                code, pickled = 0, call(text)
            except BaseException as error:
                code, pickled = 1, describe(error)
            for stream in sys.stdout, sys.stderr:
                with any_error:
                    stream.flush()
            if os.getpid() != pid:
                os._exit(code)
            value, (cpu, peak) = base64.b64encode(pickled), usage()
            # A peak that has not risen is an earlier call's.
            memory = peak if peak > peak_before else int(os.pread(sizes, 99, 0).split()[1]) * page
            answers.write(b"%d %d %d %d\n" % (code, (cpu - cpu_before) * 1e6, memory, len(value)))
            answers.write(value)
            answers.flush()
            cpu_before, peak_before = cpu, peak
            del pickled, value
    sys.exit("coaster: this interpreter gets no more calls")
