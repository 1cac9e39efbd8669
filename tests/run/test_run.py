"""Closing and reopening a run, its barriers, and what it sets in torch."""

import pytest
import torch

import stoker
from stoker.errors import StokerError
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import Script, assert_same_bits, opened, train


def test_a_notebooks_cell_can_be_run_again_with_or_without_closing(tmp_path):
    expected = train(tmp_path / "whole").model
    first = Script(opened(tmp_path / "cells")).loop(steps=2)
    second = Script(opened(tmp_path / "cells")).loop(steps=5)
    with pytest.raises(StokerError, match="run is over"):
        first.run.log(late=1)
    second.run.close()
    third = Script(opened(tmp_path / "cells")).loop(steps=8)
    for script in (first, second, third):
        script.run.close()
    assert_same_bits(third.model, expected)
    assert len(third.seen) == 45


def test_a_run_that_is_closed_amid_a_loop_leaves_the_next_its_seed(tmp_path):
    first = opened(tmp_path)
    expected, steps = torch.rand(3), first.steps()
    next(steps)
    with opened(tmp_path):
        assert torch.rand(3).equal(expected)


def test_a_run_may_be_closed_within_its_block(tmp_path):
    with opened(tmp_path) as run:
        run.close()
        assert train(tmp_path, steps=1).run.step == 1


def test_deterministic_algorithms_last_as_long_as_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def put():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    with opened(tmp_path, deterministic=True):
        assert not torch.backends.cudnn.benchmark
        with pytest.raises(RuntimeError, match="deterministic implementation"):
            put()
    put()
    assert torch.backends.cudnn.benchmark


def takes_turns(folder):
    def note(word):
        with (folder / "order").open("a") as file:
            print(word, file=file)

    with opened(folder / "run") as run:
        with run.rank_zero_first():
            with run.rank_zero_first():  # as in a helper that the block calls
                pass
            if run.rank == 0:
                train_a_while()
            note(f"first-{run.rank}")
        if run.rank == 1:
            train_a_while()
            note("before-1")
        run.barrier()
        note("after")


def train_a_while():
    sum(range(5_000_000))


@needs_fork
def test_rank_0_goes_first_and_a_barrier_waits_for_all(tmp_path):
    run_ranks(takes_turns, tmp_path, world_size=2).check()
    order = ["first-0", "first-1", "before-1", "after", "after"]
    assert (tmp_path / "order").read_text().split() == order


def misuses_barriers(folder):
    with stoker.Run(folder) as run:
        with pytest.raises(StokerError, match=r"1 in run\.gather and 1 in run\.barrier"):
            run.barrier() if run.rank else run.gather(1)
        with run.rank_zero_first():
            print("in the block")
            raise OSError("the download failed")


@needs_fork
def test_no_rank_waits_for_ever_at_a_barrier(tmp_path):
    codes, outputs = run_ranks(misuses_barriers, tmp_path, world_size=2)
    assert codes == [1, 1]
    assert "because rank 0 failed: OSError: the download failed" in outputs[1]
    assert "in the block\n" not in outputs[1]
