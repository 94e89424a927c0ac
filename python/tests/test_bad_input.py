import glob
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import threading

import coaster
import pytest
from coaster._connection import find_program


def core_of(pool):
    return json.loads(pathlib.Path(*glob.glob(f"{pool.dir}/access/owner.*")).read_text())["pid"]


def test_what_cannot_be_pickled_is_named(pool):
    lock = threading.Lock()
    for future, words in [
        (pool.submit(lambda: lock), "the function <lambda>.*_thread.lock"),
        (pool.submit(id, lock), "the arguments of id.*_thread.lock"),
        (pool.submit(lambda: threading.Lock()), "the call's result.*_thread.lock"),
    ]:
        with pytest.raises(pickle.PicklingError, match=words):
            future.result()


def test_an_exception_that_cannot_travel_or_must_not_be_raised_is_described(pool):
    class Odd(Exception):
        def __init__(self, one, two):
            super().__init__(one)

    def raise_it(make):
        raise make()

    for make, words in [
        (lambda: Odd("first", 2), "Odd: first"),
        (lambda: SystemExit(0), "SystemExit: 0"),
        (StopIteration, "StopIteration"),
    ]:
        with pytest.raises(coaster.TaskError, match=f"it raised .*{words}"):
            pool.submit(raise_it, make).result()


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV"),
        (lambda: os._exit(0), "exited with code 0, and gave no answer"),
    ],
)
def test_a_call_that_ends_its_interpreter_fails_alone(pool, crash, words):
    futures = [pool.submit(crash if n == 100 else int) for n in range(200)]
    with pytest.raises(coaster.TaskError, match=words):
        futures.pop(100).result()
    assert [future.result() for future in futures] == [0] * 199


def test_a_call_that_answers_its_timeout_by_returning_has_still_failed(pool):
    def stubborn():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        return signal.sigwait([signal.SIGTERM])

    with pytest.raises(coaster.TaskError, match="timed out"):
        pool.with_options(timeout=1).submit(stubborn).result()
    assert pool.submit(int).result() == 0


def test_a_call_past_its_memory_limit_is_killed(pool):
    def greedy():
        held = b"x" * (400 << 20)
        signal.pause()
        return held

    with pytest.raises(coaster.TaskError, match="memory_limit"):
        pool.with_options(memory_limit="100M").submit(greedy).result()


def test_a_result_past_the_limit_names_it(pool):
    with pytest.raises(ValueError, match="97.0 MiB, past the limit of 96 MiB"):
        pool.submit(bytes, 97 << 20).result()


def test_a_call_past_the_limit_of_a_site_that_shares_no_files_names_it():
    with coaster.Executor(1, staging="copy") as pool:
        assert pool.submit(len, bytes(1 << 20)).result() == 1 << 20
        with pytest.raises(coaster.RefusedError, match="past the limit of 1.5 MiB"):
            pool.submit(len, bytes(2 << 20)).result()


def test_a_python_of_another_version_is_named():
    other = pathlib.Path("other").absolute()
    pretend = "import sys; sys.version_info = (3, 6); exec(sys.argv.pop(1))"
    other.write_text(f'#!/bin/sh\nshift 2\nexec {sys.executable} -c "{pretend}" "$@"')
    other.chmod(0o755)
    with coaster.Executor(1, python=other) as pool:
        error = pool.submit(int).exception()
    assert "the node has Python 3.6, and the call needs {}.{}".format(*sys.version_info) in str(
        error
    )


def test_a_task_that_fits_nowhere_is_refused_alone(pool):
    futures = [pool.run("true", cores=999 if n == 5 else 1) for n in range(10)]
    after = pool.run("true", after=futures[5])
    with pytest.raises(coaster.RefusedError, match="999 cores"):
        futures.pop(5).result()
    assert isinstance(after.exception(), coaster.RefusedError)
    assert {future.result().state for future in futures} == {"done"}
    with pytest.raises(coaster.RefusedError, match="not a size"):
        pool.run("true", memory="lots").result()
    with pytest.raises(TypeError, match="unknown option 'core'"):
        pool.run("true", core=2)


def test_a_task_too_long_to_send_is_refused_alone(pool):
    with pytest.raises(coaster.RefusedError, match="past the limit of 4"):
        pool.run("x" * 5_000_000).result()
    assert pool.submit(int).result() == 0


def test_a_forked_child_is_told_to_make_its_own(pool):
    if not (child := os.fork()):
        try:
            pool.submit(int)
        except RuntimeError as error:
            os._exit("fork" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_directory_with_unfinished_tasks_is_refused():
    with coaster.Executor(1, dir="kept", orphan_timeout="1s") as pool:
        future = pool.run("sleep 1000")
        pool.status()
        os.kill(core_of(pool), signal.SIGKILL)
        future.exception()
    with pytest.raises(coaster.ServiceError, match="kept has 1 unfinished task"):
        coaster.Executor(1, dir="kept")


def test_a_bad_site_key_is_named():
    with pytest.raises(coaster.ServiceError, match="did you mean `max_pilots`"):
        coaster.Executor(max_pilot=3)


@pytest.mark.parametrize("victim", ["core", "api"])
def test_a_dead_service_fails_every_future(gate, victim):
    with coaster.Executor(1, orphan_timeout="1s") as pool:
        futures = [pool.run(["cat", gate]), pool.submit(int)]
        with open(gate, "w"):
            api = pool._ledger.connection._process.pid
            os.kill(core_of(pool) if victim == "core" else api, signal.SIGKILL)
            words = "is dead" if victim == "core" else "killed by signal 9"
            for future in futures:
                with pytest.raises(coaster.ServiceError, match=words):
                    future.result()
            with pytest.raises(coaster.ServiceError, match=words):
                pool.submit(int)
    status = json.loads(subprocess.check_output([find_program(), "status", "--json"]))
    assert status["state"] == ("dead" if victim == "core" else "cancelled")
