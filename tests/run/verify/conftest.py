import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.run.verify import trials
from stoker.run.verify.records import PLAN_VARIABLE
from stoker.run.verify.scratch import Scratch
from tests.run.processes import run_ranks
from tests.run.verify.scripts import as_python


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, with a parent of its own."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def verify(project, monkeypatch):
    """`stoker verify`, with forked processes, as each new one would import torch for seconds."""
    if sys.platform != "linux":
        pytest.skip("forks")
    monkeypatch.setattr(trials, "run_processes", _forked)

    def verify(*arguments):
        result = CliRunner().invoke(main, ["verify", *map(str, arguments)], catch_exceptions=False)
        return result.exit_code, " ".join(result.output.split())

    return verify


def _forked(arguments, plan, *, folder, count, **_):
    scratch = Scratch(Path(plan.scratch))
    for rank in range(count):
        scratch.records(rank).write_text("")
    env = {PLAN_VARIABLE: plan.to_json()}
    outcome = run_ranks(as_python, arguments, folder, world_size=count, env=env)
    for rank, output in enumerate(outcome.outputs):
        scratch.output(rank).write_text(output)
    return outcome.codes
