import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PAGES = (ROOT / "docs/python.md").read_text() + (ROOT / "README.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGES, re.DOTALL)


@pytest.mark.parametrize(("code", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_it_shows_on_a_mock_of_slurm(code, output):
    pathlib.Path("example.py").write_text(code)
    command = ["lrm-mock", "exec", "--profile", "slurm", "--", sys.executable, "example.py"]
    assert subprocess.check_output(command, text=True) == output
