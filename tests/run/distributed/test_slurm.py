"""Tasks with the variables that SLURM 22.05's srun gives them."""

import os
import socket

import pytest
from torch.testing import assert_close

import stoker
from stoker.errors import SetupError
from stoker.run.distributed import group, slurm
from stoker.run.distributed.launch import RankInfo
from stoker.run.distributed.slurm import SlurmTask, first_host
from tests.run import toy
from tests.run.processes import _command, free_port, needs_fork, run_ranks, stoker_train

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TASK = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[08-09]",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", variables)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TASK, (3, 4, 1)),
        (BATCH_SCRIPT, (0, 1, 0)),
        (TASK | {"SLURM_PTY_PORT": "40000"}, (0, 1, 0)),
        (TASK | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1, 0)),
        (TASK | {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "5"}, (9, 16, 5)),
    ],
)
def test_only_the_tasks_of_a_bare_srun_take_their_ranks_from_slurm(
    environment, variables, expected
):
    environment(variables)
    assert RankInfo.from_environment()[:3] == expected


def test_where_tasks_meet(environment):
    def place(**variables):
        environment(TASK | variables)
        return SlurmTask.from_environment()[-2:]

    assert place()[0] == "gpu08"
    assert place(SLURM_PROCID="0") == place()
    assert len({place(), place(SLURM_JOB_ID="8"), place(SLURM_STEP_ID="1")}) == 3
    assert place(MASTER_ADDR="head", MASTER_PORT="1234") == ("head", 1234)
    with pytest.raises(SetupError, match="SLURM_PROCID is 'x'"):
        place(SLURM_PROCID="x")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("n1,n2", "n1"), ("n[009-011,20],m3", "n009"), ("a,b[1-2]", "a"), ("r[2,4]-n[5-6]", "r2-n5")],
)
def test_the_first_host_is_the_one_that_scontrol_lists_first(nodes, first):
    assert first_host(nodes) == first


def srun(target, *args, port=None):
    return run_ranks(as_task, port or free_port(), target, *args, world_size=2)


def as_task(port, target, *args):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    os.environ.update(TASK, SLURM_PROCID=rank, SLURM_LOCALID=rank, MASTER_PORT=str(port))
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="1")
    target(*args)


@needs_fork
def test_two_tasks_train_one_run(tmp_path):
    stoker_train(toy.write_config(tmp_path / "one")).check()
    srun(_command, "train", str(toy.write_config(tmp_path / "two"))).check()
    assert "2 x cpu" in (tmp_path / "two/run/log.txt").read_text()
    assert not list(tmp_path.rglob(".srun*"))
    one, two = (toy.weights(tmp_path / name / "run") for name in ("one", "two"))
    assert_close(one, two, rtol=0, atol=1e-10)


def sweep(folder):
    task = int(os.environ["SLURM_PROCID"])
    for trial in range(1 + task):
        with stoker.Run(folder / f"{task}-{trial}", seed=task) as run:
            assert (run.rank, run.world_size) == (0, 1)
            assert list(run.shard(range(3))) == [0, 1, 2]


@needs_fork
def test_tasks_with_a_folder_each_stay_separate_runs(tmp_path):
    assert "is a run of its own" in srun(sweep, tmp_path).check().outputs[0]
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["0-0", "1-0", "1-1"]


ONE_NODE = TASK | {"SLURM_STEP_NUM_NODES": "1"}


@pytest.fixture
def new_process(monkeypatch):
    monkeypatch.setattr(group, "_is_one_run", {})


@pytest.mark.parametrize("first", ["0", "2"])
def test_a_sweep_goes_on_when_tasks_come_late_or_never(
    tmp_path, environment, monkeypatch, new_process, first
):
    environment(ONE_NODE | {"SLURM_PROCID": first})
    monkeypatch.setattr(slurm, "_SECONDS_FOR_SECOND_TASK", 0)
    with stoker.Run(tmp_path / "first", device="cpu") as run:
        assert (run.rank, run.world_size) == (0, 1)

    environment(ONE_NODE)
    monkeypatch.setattr(slurm, "_SECONDS_FOR_SECOND_TASK", 600)
    monkeypatch.setattr(slurm.time, "sleep", lambda _: pytest.fail("A later task waited."))
    with stoker.Run(tmp_path / "later", device="cpu") as run:
        assert (run.rank, run.world_size) == (0, 1)


def sweep_in_other_parents(folder):
    slurm._SECONDS_FOR_SECOND_TASK = 10**6  # so that only a sign of the other task ends the wait
    os.environ["SLURM_SUBMIT_DIR"] = str(folder)
    with stoker.Run(folder / os.environ["SLURM_PROCID"] / "run", timeout=10**6) as run:
        assert run.world_size == 1


@needs_fork
def test_tasks_whose_folders_lie_apart_find_that_out_where_the_job_was_submitted(tmp_path):
    srun(sweep_in_other_parents, tmp_path).check()


def one_folder(folder):
    os.environ["SLURM_SUBMIT_DIR"] = str(folder)
    name = "link" if os.environ["SLURM_PROCID"] == "1" else "runs"
    with stoker.Run(folder / name / "run") as run:
        assert run.world_size == 2


@needs_fork
def test_tasks_that_reach_one_folder_by_two_paths_are_one_run(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "link").symlink_to("runs")
    srun(one_folder, tmp_path).check()
    assert not list(tmp_path.rglob(".srun*"))


def test_a_port_in_use_is_named(tmp_path, environment, new_process):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        environment(TASK | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": port})
        other = SlurmTask.from_environment()._replace(rank=1)
        with slurm.FolderMarker(other, tmp_path / "run") as marker:
            marker._paths[0].touch()
            with pytest.raises(SetupError, match=f"port {port}: .*in use.*MASTER_PORT"):
                stoker.Run(tmp_path / "run", device="cpu")


@needs_fork
def test_a_requeued_job_restarts_only_once(tmp_path):
    config = toy.write_config(tmp_path)

    def old_runs(job, requeues):
        variables = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": requeues}
        stoker_train(config, "train.steps=1", "--restart", env=variables).check()
        return len(list(tmp_path.glob("run.old-*")))

    # Job 12 was requeued before it had begun, as when a node fails to start it.
    assert [old_runs("123", "0"), old_runs("12", "1"), old_runs("12", "2")] == [0, 1, 1]
