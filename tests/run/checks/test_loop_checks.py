"""Mistakes that people make in their own loops: each works, or is named."""

import pytest
import torch
from torch import nn

import stoker
from stoker.errors import StokerError, StokerWarning
from tests.run import toy
from tests.run.scripts import Crash, Script, assert_same_bits, take_steps, train, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
X = torch.ones(3)


@pytest.fixture
def run(tmp_path):
    with stoker.Run(tmp_path, device="cpu") as run:
        yield run


def test_gradients_that_are_never_cleared_are_warned_of(run):
    script = Script(run)
    with pytest.warns(StokerWarning, match="were not cleared"):
        for step in run.steps(script.batches, steps=2):
            for batch in step:
                script.backward(batch)
            script.optimizer.step()


def test_gradients_may_be_cleared_at_the_top_of_the_step(tmp_path):
    with stoker.Run(tmp_path / "top", device="cpu") as run:
        script = Script(run)
        for step in run.steps(script.batches, steps=8, batches_per_step=5):
            script.optimizer.zero_grad()
            for batch in step:
                script.backward(batch)
            script.optimizer.step()
    assert_same_bits(script.model, train(tmp_path / "whole").model)


def test_a_plain_backward_is_warned_of_where_it_would_be_wrong(run):
    script = Script(run)
    with pytest.warns(StokerWarning, match="without run.backward"):
        for step in run.steps(script.batches, steps=1, batches_per_step=2):
            for index, x, _ in step:
                script.model(index, x).mean().backward()


def test_an_update_amid_the_batches_is_refused(run):
    script = Script(run)
    with pytest.raises(StokerError, match="belong after `for batch in step`"):
        for step in run.steps(script.batches, steps=1, batches_per_step=2):
            for batch in step:
                script.take([batch])


def test_two_counts_for_one_batch_are_refused(run):
    model = run.wrap(nn.Linear(3, 1))
    with pytest.raises(StokerError, match="count=3 and then count=40"):
        for step in run.steps(run.shard([X])):
            for x in step:
                run.backward(model(x).sum(), count=3)
                run.backward(model(x).sum(), count=40)


def test_leaving_a_step_half_way_is_refused(run):
    script = Script(run)
    with pytest.raises(StokerError, match="before its last batch"):
        for step in run.steps(script.batches, steps=1, batches_per_step=2):
            for batch in step:
                script.backward(batch)
                break


def test_a_loss_from_outside_the_autocast_is_refused(tmp_path):
    with stoker.Run(tmp_path, device="cpu", bf16=True) as run:
        (x,) = next(loop := run.steps(run.shard([X])))
        with pytest.raises(StokerError, match="bf16 covers"):
            run.backward(nn.Linear(3, 1)(x).sum())
        loop.close()


def test_an_error_amid_the_batches_leaves_no_autocast_behind_and_saves_nothing(tmp_path):
    with pytest.raises(Crash), stoker.Run(tmp_path, device="cpu", bf16=True) as run:
        for step in run.steps(run.shard([X])):
            for _ in step:
                raise Crash
    assert not torch.is_autocast_enabled("cpu")
    assert not (tmp_path / "checkpoints").exists()


def test_steps_that_a_break_left_unsaved_are_reported(tmp_path, capsys):
    with stoker.Run(tmp_path, device="cpu", checkpoint_every=2) as run:
        script = Script(run)
        for step in run.steps(script.batches):
            script.take(step)
            if step.number == 3:
                break
    assert "left at step 3, and checkpoints reach step 2." in capsys.readouterr().err


def test_evaluation_in_the_loop_changes_nothing_that_is_trained(tmp_path):
    def evaluate(script):
        for index, x, _ in script.run.shard(torch.utils.data.DataLoader(toy.Augmented(9), 4)):
            script.run.gather(script.model(index, x))  # with dropout on, and gradients too

    assert_same_bits(train(tmp_path / "with", evaluate).model, train(tmp_path / "without").model)


@pytest.mark.parametrize(
    "use",
    [
        lambda run: run.log(loss=1),
        lambda run: run.gather(1),
        lambda run: run.save(),
        lambda run: run.steps(run.shard([X])),
    ],
)
def test_a_run_that_is_over_says_so(tmp_path, use):
    with pytest.raises(StokerError, match="This run is over"):
        use(train(tmp_path, steps=1).run)


@pytest.mark.parametrize("training", [True, False], ids=["left in eval", "loaded in eval"])
def test_a_mode_that_a_resume_would_not_find_is_warned_of(run, training):
    script = Script(run)
    script.model.train(training)
    with pytest.warns(StokerWarning, match=r"Model began .* model\.train\(\)") as warned:
        script.loop(lambda _: script.model.train(not script.model.training), steps=4)
    assert len(warned) == 1


def test_a_layer_that_is_frozen_in_eval_mode_is_warned_of(run):
    model = run.wrap(two_layers())
    run.track(model=model)
    with pytest.warns(StokerWarning, match=r"Sequential\.1 began this loop in train mode"):
        take_steps(run, model, after=lambda number: number == 3 and model[1].eval())


def test_each_loop_may_have_its_own_mode_and_go_on_in_the_same_data(run):
    script = Script(run).loop(steps=2)
    script.model.eval()
    script.loop(steps=1)
    assert sorted(script.seen) == list(range(45))


def test_a_look_at_the_data_that_costs_the_epoch_a_batch_is_warned_of(run):
    script = Script(run)
    next(iter(script.batches))
    with pytest.warns(StokerWarning, match="starts at batch 1"):
        script.loop(steps=1)
