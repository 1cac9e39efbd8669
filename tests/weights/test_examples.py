import re
import runpy
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def test_the_example_loads_and_initialises(capsys):
    runpy.run_path(str(ROOT / "examples" / "load_or_initialise.py"))
    assert capsys.readouterr().out.splitlines() == [
        "same outputs: True",
        "same trunk: True",
        "left behind: ['heads.words.bias', 'heads.words.weight']",
    ]


def test_the_manuals_first_example_runs(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "weights.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert not torch.equal(names["tuned"].heads.tags.weight, names["new"].heads.words.weight)
