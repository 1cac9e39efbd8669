import pytest
import torch

import stoker
from stoker.errors import ConfigError, SetupError
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened


def value_in(checkpoint):
    return stoker.VarBuilder.open(checkpoint).get("value").item()


def test_a_name_holds_the_state_of_its_last_save_and_is_never_pruned(tmp_path):
    with opened(tmp_path, keep=1) as run:
        run.track(value=(value := torch.zeros(())))
        for step in run.steps(run.shard(range(9)), steps=6):
            for _ in step:
                if step.number == 1:
                    assert run.save("epoch-1.5") is None
            value += 1
            if step.number in (2, 3):
                value += 0.5  # such as averaged weights, put in for the save
                assert run.save("best") == tmp_path / "checkpoints/best"
                value -= 0.5
    names = toy.checkpoints(tmp_path)
    found = {name: value_in(tmp_path / "checkpoints" / name) for name in names}
    assert found == {"best": 3.5, "epoch-1.5": 1, "step-00000006": 6}


def test_a_finished_script_that_gains_a_name_saves_it_once(tmp_path):
    for name in (None, "final", "final"):
        with opened(tmp_path) as run:
            run.track(value=(value := torch.zeros(())))
            for step in run.steps(run.shard(range(9)), steps=1):
                value += len(list(step))
            value += 1
            assert value_in(run.save(name)) == 2
    assert toy.checkpoints(tmp_path) == ["final", "step-00000001-2", "step-00000001-3"]


@pytest.mark.parametrize(
    "name", ["", "../up", "a/b", ".hidden", "STEP-1", "100", "a.", "a" * 65, 3, "a\n"]
)
def test_a_name_that_is_no_plain_folder_name_is_refused(tmp_path, name):
    with opened(tmp_path) as run, pytest.raises(ConfigError, match="expected a name such as"):
        run.save(name)


def test_a_users_own_folder_is_not_replaced(tmp_path):
    (tmp_path / "checkpoints/best").mkdir(parents=True)
    (notes := tmp_path / "checkpoints/best/notes.txt").touch()
    with opened(tmp_path) as run, pytest.raises(SetupError, match="best is not a checkpoint"):
        run.save("best")
    assert notes.exists()


def name_on_one_rank(folder):
    with opened(folder, checkpoint_every=None) as run:
        run.track(value=(value := torch.zeros(())))
        for step in run.steps(run.shard(range(8)), steps=3):
            for _ in step:
                if (step.number, run.rank) == (2, 1):
                    run.save("odd")
            value += 1


@needs_fork
def test_amid_a_step_any_rank_may_ask_for_a_name(tmp_path):
    run_ranks(name_on_one_rank, tmp_path, world_size=2).check()
    assert value_in(tmp_path / "checkpoints/odd") == 2
