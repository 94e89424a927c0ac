import concurrent.futures as cf
import functools
import importlib
import json
import os
import pathlib
import subprocess
import sys
from datetime import timedelta

import coaster
import pytest
from coaster._connection import find_program


def test_map_keeps_order_and_pays_each_import_once_a_slot(pool):
    results = list(pool.map(lambda n: (n * n, os.getpid()), range(500)))
    assert [square for square, _ in results] == [n * n for n in range(500)]
    pids = {pid for _, pid in results}
    assert len(pids) <= 2 and os.getpid() not in pids


def test_a_call_sees_its_task_its_directory_and_our_modules(pool, monkeypatch):
    pathlib.Path("lib").mkdir()
    pathlib.Path("lib/mine.py").write_text("def twice(x, plus=0): return 2 * x + plus")
    monkeypatch.syspath_prepend("lib")
    import mine

    assert pool.submit(mine.twice, 4, plus=1).result() == 9
    future = pool.submit(os.getenv, "COASTER_TASK_ID")
    assert future.result() == str(future.task_id) == "2"
    pool.submit(os.chdir, "/").result()
    assert set(pool.map(lambda _: os.getcwd(), range(4))) == {os.getcwd()}
    monkeypatch.chdir("lib")
    assert pool.submit(os.getcwd).result() == os.getcwd()
    assert pool.submit(lambda: sys.stdin.read()).result() == ""


@pytest.mark.parametrize("is_ours", [True, False])
def test_folders_keep_their_order_on_the_node(monkeypatch, is_ours):
    for path in "early/colorsys.py", "late/statistics.py", "late/only_here.py":
        pathlib.Path(path).parent.mkdir(exist_ok=True)
        pathlib.Path(path).touch()
    monkeypatch.setattr(sys, "path", ["early", *sys.path, "late"])
    with coaster.Executor(1, python=None if is_ours else f"/.{sys.executable}") as pool:
        files = pool.map(
            lambda name: __import__(name).__file__, ["colorsys", "statistics", "only_here"]
        )
        folders = [pathlib.Path(file).parent.name for file in files]
    assert folders == ["early", "python{}.{}".format(*sys.version_info), "late"]


def test_no_call_meets_the_old_code_of_a_module(pool, monkeypatch):
    source = pathlib.Path("edited.py")
    source.write_text("def age(): return 'old'")
    monkeypatch.syspath_prepend(".")
    import edited

    assert pool.submit(edited.age).result() == "old"
    source.write_text("def age(): return 'newer'")
    with coaster.Executor(service=pool.dir) as other:
        assert other.submit(edited.age).result() == "newer"
    source.write_text("def age(): return 'the newest'")
    assert pool.submit(importlib.reload(edited).age).result() == "the newest"


def test_a_call_is_not_charged_for_an_earlier_one(pool):
    pool.submit(lambda: len(b"x" * (300 << 20))).result()
    pool.submit(int).result()
    pool.submit(lambda: setattr(os, "kept", b"x" * (300 << 20))).result()
    assert not pool.with_options(memory_limit="100M").submit(lambda: hasattr(os, "kept")).result()
    rows = subprocess.check_output([find_program(), "results", pool.dir, "--task=1-2"])
    large, small = (json.loads(row)["max_rss_bytes"] for row in rows.splitlines())
    assert small < large / 4


def test_a_function_is_fresh_for_each_call(pool):
    def grow(items, item):
        items.append(item)
        return len(items)

    assert set(pool.map(functools.partial(grow, []), range(20))) == {1}
    captured = []
    assert set(pool.map(lambda item: grow(captured, item), range(20))) == {1}


def test_what_a_call_prints_is_shown_and_kept(pool, capsys):
    for word in "one", "two":
        pool.submit(print, word).result()
    assert capsys.readouterr().out == "one\ntwo\n"
    assert subprocess.check_output([find_program(), "output", pool.dir, "--task=2"]) == b"two\n"


def test_an_exception_comes_with_its_traceback(pool):
    def deep_down():
        return {}["missing"]

    with pytest.raises(KeyError, match="missing") as caught:
        pool.submit(deep_down).result()
    assert 'in deep_down\n    return {}["missing"]' in str(caught.value.__cause__)


def test_commands_have_resources_and_wait_for_futures(pool, gate):
    first = pool.run(f"cat {gate} > built; echo $COASTER_CORES", cores=2, time=timedelta(minutes=1))
    second = pool.run(["cat", pathlib.Path("built")], after=[first], memory=1 << 20, timeout=600)
    third = pool.with_options(after=second, env={"A": 1}).submit(os.getenv, "A")
    pathlib.Path(gate).write_text("model")
    assert (first.result().stdout, second.result().stdout, third.result()) == ("2\n", "model", "1")


def test_a_failure_holds_back_what_comes_after_it(pool):
    failed = pool.run("echo no such model >&2; exit 3", name="build")
    held, anyway = pool.run("true", after=failed), pool.run("echo tidy", after_any="build")
    with pytest.raises(coaster.TaskError, match="exit code 3\n  stderr: no such model") as caught:
        failed.result()
    assert caught.value.result.exit_code == 3
    with pytest.raises(coaster.TaskError, match=r"held back by task 1 \(build\)"):
        held.result()
    assert anyway.result().stdout == "tidy\n"


def test_a_call_is_retried(pool):
    def second_time_lucky():
        return 1 / (int(os.environ["COASTER_ATTEMPT"]) - 1)

    assert pool.with_options(retries=1).submit(second_time_lucky).result() == 1


def test_cancelling_stops_a_running_call_and_wakes_waiters(gate):
    with coaster.Executor(1) as pool:
        running = pool.submit(pathlib.Path(gate).read_text)
        queued = pool.submit(pathlib.Path("ran").touch)
        with open(gate, "w"):
            assert queued.cancel() and running.cancel()
            assert cf.wait([running, queued]).done == {running, queued}
            last = pool.submit(abs, -1)
            assert last.result() == 1 and not last.cancel()
        assert pool.status()["tasks"]["cancelled"] == 2
    assert not os.path.exists("ran")


def test_large_arguments_and_results_travel_whole(pool):
    data = os.urandom(20 << 20)
    assert pool.submit(lambda more: data + more, data).result() == data * 2
    pool.shutdown()
    assert os.listdir(f"{pool.dir}/coaster-calls") == []


def test_shutdown_waits_and_then_refuses():
    pool = coaster.Executor(1)
    future = pool.submit(abs, -2)
    future.add_done_callback(lambda _: pool.shutdown())
    pool.shutdown()
    assert future.result(0) == 2
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    assert b": finished" in subprocess.check_output([find_program(), "status"])


def test_an_exception_in_the_block_cancels_the_rest():
    with pytest.raises(ZeroDivisionError), coaster.Executor(1) as pool:
        endless = pool.run("sleep 1000")
        pool.status()
        raise ZeroDivisionError
    assert endless.cancelled()
    assert b": cancelled" in subprocess.check_output([find_program(), "status"])


def test_a_standing_service_outlasts_its_clients():
    subprocess.run([find_program(), "serve", "pool", "-j1", "--detach"], check=True)
    try:
        for expected in 1, 2:
            with coaster.Executor(service="pool") as pool:
                assert pool.run("echo $COASTER_TASK_ID").result().stdout == f"{expected}\n"
    finally:
        subprocess.run([find_program(), "stop", "pool"], check=True)
    with pytest.raises(coaster.ServiceError, match="has ended"):
        coaster.Executor(service="pool")


def test_a_script_that_is_killed_leaves_no_run_behind(gate):
    script = f"import coaster; coaster.Executor(1, dir='run').run('cat {gate}').result()"
    with subprocess.Popen([sys.executable, "-c", script]) as client, open(gate, "w"):
        client.kill()
        assert subprocess.call([find_program(), "wait", "run"]) in (1, 3)
