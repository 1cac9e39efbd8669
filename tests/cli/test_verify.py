"""`stoker verify` with processes of its own. tests/run/verify has what it finds."""

import signal
import time

import psutil
import pytest
from click.testing import CliRunner

from stoker.cli import main
from tests.run.processes import ROOT, needs_fork, started
from tests.run.verify.scripts import write_script

WAITING = """\
import os, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
with open(sys.argv[1], "w") as file:
    print(os.getpid(), child.pid, file=file)
time.sleep(600)
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@needs_fork
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_no_folder(tmp_path, number, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    (tmp_path / "wait.py").write_text(WAITING)
    (temporary := tmp_path / "tmp").mkdir()
    (pids := tmp_path / "pids").touch()
    arguments = "-m", "stoker", "verify", "wait.py", pids
    with started(*arguments, cwd=tmp_path, env={"TMPDIR": str(temporary)}) as process:
        wait_for(pids.read_text)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode != 0
    wait_for(lambda: not any(is_alive(int(pid)) for pid in pids.read_text().split()))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "absent.py: expected a Python script"),
        (["nnue-demo", "--steps", "5"], "Options go before nnue-demo"),
        (["nnue-demo", "--steps=5"], "Options go before nnue-demo"),
        (["nnue-demo", "--optim.lr=fast"], "optim.lr: expected"),
    ],
)
def test_bad_arguments_get_a_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["verify", *arguments])
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.slow
def test_the_example_passes_in_new_processes(tmp_path):
    with started("-m", "stoker", "verify", ROOT / "examples/loop_stoker.py", cwd=tmp_path) as run:
        output = run.communicate()[0]
    assert run.returncode == 0, output
    assert output.count("the same, bit for bit") == 3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_script_that_differs_in_a_fork_gets_new_processes(tmp_path):
    script = write_script(tmp_path / "train.py", lr="0.01 + was_imported")
    script.write_text(f"import sys; was_imported = 'torch' in sys.modules\n{script.read_text()}")
    with started("-m", "stoker", "verify", "--nproc", 1, script, cwd=tmp_path) as run:
        output = run.communicate()[0]
    assert run.returncode == 0, output


@pytest.mark.slow
def test_a_script_may_need_a_launcher_on_one_process(tmp_path):
    script = write_script(tmp_path / "train.py", top="torch.distributed.init_process_group('gloo')")
    with started("-m", "stoker", "verify", "--nproc", 1, script, cwd=tmp_path) as run:
        output = run.communicate()[0]
    assert run.returncode == 0, output


@pytest.mark.slow
def test_the_order_of_a_set_differs_between_new_processes(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    sample = "x = x + list(set(map(str, range(999)))).index(str(index))"
    script = write_script(tmp_path / "train.py", sample=sample)
    with started("-m", "stoker", "verify", script, cwd=tmp_path) as run:
        output = run.communicate()[0]
    assert run.returncode == 1
    assert "order of a set" in " ".join(output.split())
