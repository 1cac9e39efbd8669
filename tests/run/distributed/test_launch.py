"""Runs under real torchrun agents, on 127.0.0.1."""

import os
import signal
import subprocess
from unittest.mock import Mock, patch

import pytest
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.testing import assert_close

from stoker.errors import SetupError
from stoker.run.distributed.launch import RankInfo, launch
from tests.run import toy
from tests.run.processes import free_port, needs_fork, started, stoker_train

pytestmark = needs_fork


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    config = toy.write_config(tmp_path_factory.mktemp("whole"))
    stoker_train(config, world_size=2).check()
    return config.with_name("run")


def assert_same_run(folder, whole):
    assert_close(toy.weights(folder), toy.weights(whole), rtol=0, atol=0)
    assert toy.rows(folder) == toy.rows(whole)


@pytest.mark.slow
def test_two_agents_train_one_run_and_survive_a_killed_worker(tmp_path, whole):
    agent = [
        *("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"),
        *("--local-addr=127.0.0.1", "-m", "stoker", "train", toy.write_config(tmp_path)),
    ]
    accident = {"TOY_ACCIDENT": "1 8 SIGKILL"}
    with started(*agent, env=accident) as first, started(*agent, env=accident) as second:
        output = first.communicate()[0] + second.communicate()[0]

    assert (first.returncode, second.returncode) == (0, 0), output
    assert output.count("Resuming from step 6.") == 1
    assert_same_run(tmp_path / "run", whole)


WITHOUT_LIBUV = """
import os, sys, torch.distributed

def refuse(*arguments, **options):
    raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")

from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend
c10d_rendezvous_backend.TCPStore = torch.distributed.TCPStore = refuse
os.environ["USE_LIBUV"] = "0"  # the ranks' default on Windows

from stoker.run.distributed import launch
launch._HAS_LIBUV = False
sys.exit(launch.launch(["train", sys.argv[1]], processes=2, max_restarts=0))
"""


@pytest.mark.slow
def test_nproc_starts_where_torch_has_no_libuv(tmp_path, whole):
    with started("-c", WITHOUT_LIBUV, toy.write_config(tmp_path)) as launcher:
        output = launcher.communicate()[0]
    assert launcher.returncode == 0, output
    assert_same_run(tmp_path / "run", whole)


@pytest.mark.slow
def test_nproc_outlives_a_killed_rank_without_restarting_again(tmp_path, whole):
    options = ["--nproc=2", "--max-restarts=1", "--restart"]
    command = ["-m", "stoker", "train", toy.write_config(tmp_path), *options]
    with started(*command, env={"TOY_ACCIDENT": "0 5 SIGKILL"}) as launcher:
        output = launcher.communicate()[0]

    assert launcher.returncode == 0, output
    assert "Resuming from step 3." in output
    assert_same_run(tmp_path / "run", whole)


NO_MODEL = "recipe=tests.run.toy:train_nothing"


def launched_until_step_5(folder, *arguments):
    command = ["-m", "stoker", "train", toy.write_config(folder), *arguments]
    return started(*command, env={"TOY_ACCIDENT": "0 5 wait"})


def test_ctrl_c_reaches_the_ranks_which_save_and_stop(tmp_path):
    with launched_until_step_5(tmp_path, NO_MODEL, "--nproc=2") as launcher:
        assert "waiting\n" in launcher.stdout
        os.killpg(launcher.pid, signal.SIGINT)
        output = launcher.stdout.read()
        assert launcher.wait() == 128 + signal.SIGINT

    assert "Stopped by SIGINT and saved at step 5." in output
    assert "Traceback" not in output
    assert toy.checkpoints(tmp_path / "run")[-1] == "step-00000005"


@pytest.mark.parametrize(
    ("hangup", "stopped_by"), [(signal.SIG_DFL, "SIGHUP"), (signal.SIG_IGN, "SIGUSR1")]
)
def test_a_hangup_saves_unless_nohup_ignores_it(tmp_path, hangup, stopped_by):
    inherited = signal.signal(signal.SIGHUP, hangup)
    try:
        with launched_until_step_5(tmp_path, NO_MODEL, "--max-restarts=1") as launcher:
            assert "waiting\n" in launcher.stdout
            launcher.send_signal(signal.SIGHUP)
            if hangup == signal.SIG_IGN:
                with pytest.raises(subprocess.TimeoutExpired):
                    launcher.wait(1)
                launcher.send_signal(signal.SIGUSR1)
            output = launcher.stdout.read()
    finally:
        signal.signal(signal.SIGHUP, inherited)
    assert f"Stopped by {stopped_by} and saved at step 5." in output


def test_ranks_end_with_a_killed_launcher(tmp_path, whole):
    with launched_until_step_5(tmp_path, "--nproc=2") as launcher:
        assert "waiting\n" in launcher.stdout
        launcher.kill()
        launcher.stdout.read()  # which ends when no rank holds the pipe

    stoker_train(tmp_path / "toy.yaml", world_size=2).check()
    assert_same_run(tmp_path / "run", whole)


@pytest.mark.parametrize(
    ("ends", "told"),
    [
        ([(-signal.SIGTERM, 0), (1, 0), (-9, 0)], "Error: rank 2 was killed by SIGKILL.\n"),
        ([(-signal.SIGTERM, 0), (1, 0), (-9, 30)], ""),
    ],
)
def test_the_launcher_names_a_killed_rank_unless_it_killed_it(monkeypatch, capsys, ends, told):
    failures = {rank: ProcessFailure(rank, 1, code, "") for rank, (code, _) in enumerate(ends)}
    for failure, (_, seconds) in zip(failures.values(), ends, strict=True):
        failure.timestamp = seconds
    agent = Mock(side_effect=ChildFailedError("stoker", failures))
    monkeypatch.setattr("torch.distributed.launcher.api.launch_agent", agent)
    with patch.dict(os.environ):
        assert launch([], processes=3, max_restarts=0) == 1
    assert capsys.readouterr().err == told


def test_without_rank_there_is_one_process(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert RankInfo.from_environment() == RankInfo(rank=0, world_size=1)


@pytest.mark.parametrize(("rank", "world_size"), [("2", "2"), ("-1", "2"), ("0", ""), ("x", "2")])
def test_a_rank_outside_the_world_is_refused(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    with pytest.raises(SetupError, match=f"found RANK={rank} and WORLD_SIZE={world_size}"):
        RankInfo.from_environment()
