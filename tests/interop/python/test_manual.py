import doctest
import re

import pytest
import shardpoint
from support import ROOT, script


def run_examples(page, directory):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    script("\n".join(["import os, sys; os.chdir(sys.argv[1])", *blocks]), directory)


def test_the_examples_of_moving_run(tmp_path):
    run_examples("docs/moving.md", tmp_path)
    assert shardpoint.restore(tmp_path / "orbax_run/200")["step"] == 200
    assert list(shardpoint.restore(tmp_path / "new/100")["model"]) == ["weight", "bias"]


def test_the_examples_of_the_manual_run(tmp_path):
    run_examples("docs/python.md", tmp_path)
    with shardpoint.Run(tmp_path / "run") as run:
        assert run.steps() == [10, 20, 30]


@pytest.mark.parametrize("name", ["Checkpointer", "PerProcess", "Run", "SaveHandle", ""])
def test_the_examples_of_the_docstrings_run(name):
    text = (getattr(shardpoint, name) if name else shardpoint).__doc__
    test = doctest.DocTestParser().get_doctest(text, dict(vars(shardpoint)), name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted and not results.failed
