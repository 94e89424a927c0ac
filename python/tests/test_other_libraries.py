import asyncio
import concurrent.futures as cf

import dask
import dask.array
import nbclient
import nbformat


def test_as_completed(pool, gate):
    slow, quick = pool.run(["cat", gate]), pool.submit(abs, -1)
    order = cf.as_completed([slow, quick])
    assert next(order) is quick
    open(gate, "w").close()
    assert next(order) is slow


def test_asyncio(pool):
    async def both():
        call = asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)
        return await asyncio.gather(call, asyncio.wrap_future(pool.run("echo hi")))

    power, command = asyncio.run(both())
    assert (power, command.stdout) == (32, "hi\n")


def test_dask(pool):
    numbers = dask.array.arange(1_000_000, chunks=100_000)
    total, more = dask.compute(numbers.sum(), dask.delayed(len)("abc"), scheduler=pool)
    assert (total, more) == (499_999_500_000, 3)
    assert pool.status()["tasks"]["done"] > 10


def test_a_notebook():
    cells = [
        "import coaster; pool = coaster.Executor(1)",
        "class Point:\n    x = 1\ndef make(): return Point()",
        "print(isinstance(pool.submit(make).result(), Point))",
        "def make(): print('again')",
        "pool.submit(make).result()",
        "def half(n):\n    return n / 0\ncause = pool.submit(half, 1).exception().__cause__",
        "print('return n / 0' in str(cause)); pool.shutdown()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    printed = [output.get("text") for cell in notebook.cells for output in cell.outputs]
    assert printed == ["True\n", "again\n", "True\n"]
