import doctest
import re

import shardpoint
from support import ROOT, script


def test_the_examples_of_the_manual_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    script("\n".join(["import os, sys; os.chdir(sys.argv[1])", *blocks]), tmp_path)
    with shardpoint.Run(tmp_path / "run") as run:
        assert run.steps() == [10, 20, 30]


def test_the_example_of_the_package_runs():
    results = doctest.testmod(shardpoint)
    assert results.attempted and not results.failed
