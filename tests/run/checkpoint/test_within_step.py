"""A save inside a step's body, which a resume can't enter half way."""

import gc
import os
import signal
import sys
from contextlib import suppress

import pytest
import torch

from tests.run import toy
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import Crash, opened


def count(run, place, after_save=lambda: None):
    """Each step adds 1 before its batches and 10 after them. Step 3 saves between the two."""
    run.track(total=(total := torch.zeros(())))
    for step in run.steps(run.shard(range(99)), steps=4):
        total += 1
        if place == "after the batches":
            list(step)
        if step.number == 3:
            run.save("best")
            after_save()
        list(step)
        total += 10
        run.log(total=total, ranks=len(run.gather(0)))
    return total.item()


def killed(folder, place, rank):
    with opened(folder, checkpoint_every=2, keep=1) as run:
        count(run, place, lambda: run.rank == rank and os.kill(os.getpid(), signal.SIGKILL))


def assert_ends_exactly(folder, place):
    with opened(folder) as run:
        assert run.step == 2
        assert count(run, place) == 44
    assert [(row["step"], row["total"]) for row in toy.rows(folder)] == [
        (step, 11 * step) for step in range(1, 5)
    ]


@needs_fork
@pytest.mark.parametrize(
    ("place", "ranks"),
    [("before the batches", 1), ("after the batches", 1), ("after the batches", 2)],
)
def test_a_kill_before_the_steps_end_repeats_the_step(tmp_path, place, ranks):
    outcome = run_ranks(killed, tmp_path, place, ranks - 1, world_size=ranks)
    assert outcome.codes[-1] == -signal.SIGKILL
    run_ranks(assert_ends_exactly, tmp_path, place, world_size=ranks).check()
    (aside,) = (tmp_path / "checkpoints").glob("*.unfinished-1")
    assert f"It is now {aside.name}" in (tmp_path / "log.txt").read_text()
    with opened(tmp_path, resume_from=aside.name) as run:
        run.track(total=(total := torch.zeros(())))
    assert total == 23


def raising(error):
    def after_save():
        raise error

    return after_save


def interrupted(folder, place="after the batches"):
    with suppress(KeyboardInterrupt), opened(folder, checkpoint_every=2, keep=1) as run:
        count(run, place, raising(KeyboardInterrupt))


def test_a_second_interrupt_is_like_a_kill(tmp_path):
    interrupted(tmp_path)
    assert_ends_exactly(tmp_path, "after the batches")


def test_the_newest_checkpoint_counts_if_it_is_asked_for(tmp_path):
    interrupted(tmp_path)
    for _ in range(2):
        with opened(tmp_path, resume_from="best") as run:
            assert run.step == 3


@pytest.mark.parametrize("place", ["before the batches", "after the batches"])
def test_a_branch_of_a_killed_run_starts_from_a_whole_step(tmp_path, place):
    interrupted(tmp_path / "killed", place)
    with opened(tmp_path / "branch", resume_from=tmp_path / "killed") as run:
        assert count(run, place) == 44


def test_a_steps_number_names_the_checkpoint_of_its_end(tmp_path):
    interrupted(tmp_path, "before the batches")  # in step 3, which saves as step 2 again
    with opened(tmp_path, resume_from=2) as run:
        assert count(run, "before the batches") == 44


@pytest.mark.parametrize("error", [SystemExit, Crash])
def test_a_script_that_saves_and_leaves_goes_on_from_there(tmp_path, capsys, error):
    with suppress(error), opened(tmp_path, keep=1) as run:
        count(run, "after the batches", raising(error))
    before = ["step-00000002"] * (error is Crash)
    assert toy.checkpoints(tmp_path) == ["best", *before, "step-00000003"]
    with opened(tmp_path) as run:
        assert run.step == 3
    assert "may differ from an unbroken one" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["before the batches", "after the batches"])
def test_an_exception_leaves_the_checkpoint_before_for_an_exact_resume(tmp_path, capsys, place):
    with suppress(Crash), opened(tmp_path, checkpoint_every=2, keep=1) as run:
        count(run, place, raising(Crash))
    assert "set resume_from to step-00000002." in capsys.readouterr().err
    with opened(tmp_path, resume_from="step-00000002") as run:
        assert count(run, place) == 44


def test_so_does_one_that_never_closes_its_run(tmp_path, monkeypatch):
    monkeypatch.delattr(sys, "last_value", raising=False)
    with suppress(Crash):
        count(opened(tmp_path), "after the batches", raising(Crash))
    gc.collect()
    with opened(tmp_path) as run:
        assert run.step == 3


def test_a_users_files_move_to_the_checkpoint_of_the_steps_end(tmp_path):
    with opened(tmp_path) as run:
        for step in run.steps(run.shard(range(9)), steps=1):
            list(step)
            (run.save() / "tokenizer").mkdir()
    assert toy.checkpoints(tmp_path) == ["step-00000001-2"]
    assert (tmp_path / "checkpoints/step-00000001-2/tokenizer").is_dir()
