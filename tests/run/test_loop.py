import copy
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import stoker
from stoker.errors import ConfigError, DataError, StokerError
from tests.run import toy
from tests.run.scripts import Script, assert_same_bits, train

pytestmark = pytest.mark.filterwarnings("ignore:run.track was not given the optimizer")
X = torch.randn(23, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def run(tmp_path):
    with stoker.Run(tmp_path, device="cpu", log_every=1) as run:
        yield run


@pytest.fixture
def model(run):
    model = run.wrap(nn.Linear(3, 1).double())
    run.track(model=model)
    return model


def loss_of(model, x):
    return model(x).square().mean()


def gradient_of(model, x):
    twin = copy.deepcopy(model)
    return torch.autograd.grad(loss_of(twin, x), twin.weight)[0]


@pytest.mark.parametrize("batches_per_step", [1, 2, 3, 7])
def test_gradient_and_logged_loss_are_means_over_the_steps_samples(run, model, batches_per_step):
    size, losses = 5 * batches_per_step, []
    for step in run.steps(run.shard(DataLoader(X, 5)), epochs=1, batches_per_step=batches_per_step):
        for x in step:
            run.backward(loss_of(model, x), count=len(x))
        whole = X[run.step * size :][:size]
        assert_close(model.weight.grad, gradient_of(model, whole), rtol=0, atol=1e-14)
        losses.append(loss_of(model, whole).item())
        model.zero_grad()
    assert [row["loss"] for row in toy.rows(run.dir)] == pytest.approx(losses)
    assert run.metrics["samples"] == 23


@pytest.mark.parametrize("left_out", [0, 1, 2])
@pytest.mark.parametrize("how", ["continue", "count of 0"])
def test_a_batch_can_be_left_out_even_if_its_mean_is_nan(run, model, left_out, how):
    parts = list(X.split([4, 10, 9]))
    for step in run.steps(run.shard(parts), steps=1, batches_per_step=3):
        for place, x in enumerate(step):
            if place != left_out:
                run.backward(loss_of(model, x), count=len(x))
            elif how != "continue":
                run.backward((model(x) * 0).sum() / 0, count=torch.tensor(0))
    rest = torch.cat(parts[:left_out] + parts[left_out + 1 :])
    assert_close(model.weight.grad, gradient_of(model, rest))


def test_a_second_pass_gives_the_same_batches_and_adds_its_own_mean(run, model):
    for step in run.steps(run.shard(DataLoader(X, 10)), steps=1, batches_per_step=3):
        for _ in range(2):
            for x in step:
                run.backward(loss_of(model, x), count=len(x))
    assert_close(model.weight.grad, 2 * gradient_of(model, X))
    assert run.metrics["samples"] == 23


def test_two_losses_of_one_batch_are_added(run, model):
    for step in run.steps(run.shard(DataLoader(X, 10)), steps=1, batches_per_step=3):
        for x in step:
            run.backward(loss_of(model, x), count=len(x))
            run.backward(2 * loss_of(model, x), count=len(x))
    assert_close(model.weight.grad, 3 * gradient_of(model, X))


def test_a_steps_only_batch_can_be_unpacked(run, model):
    for step in run.steps(run.shard([X]), steps=1):
        (x,) = step
        run.backward(loss_of(model, x), count=len(x))
    assert_close(model.weight.grad, gradient_of(model, X))


def test_a_grad_scaler_scales_the_gradient_but_not_the_log(run, model):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in run.steps(run.shard([X]), steps=1):
        for x in step:
            run.backward(loss_of(model, x), count=len(x), scaler=scaler)
    assert_close(model.weight.grad, 8 * gradient_of(model, X))
    assert run.metrics["loss"] == pytest.approx(loss_of(model, X).item())


def test_each_sample_comes_once_an_epoch_and_the_first_limit_ends_the_loop(run):
    script = Script(run)
    epochs = []
    for step in run.steps(script.batches, epochs=2, steps=100, batches_per_step=5):
        assert step.number == run.step + 1
        script.take(step)
        epochs.append(step.epoch)
    assert epochs == [0, 0, 0, 1, 1, 1]
    assert sorted(script.seen[:45]) == sorted(script.seen[45:]) == list(range(45))


def test_a_length_counts_from_the_start_of_its_own_loop(run):
    script = Script(run).loop(steps=3)  # to the very end of an epoch
    assert script.loop(epochs=1).run.step == 6
    assert script.loop(steps=2).run.step == 8


def test_no_two_batches_draw_alike_and_drawing_more_shifts_no_later_step(tmp_path):
    def draws(folder, greedy):
        found = []
        with stoker.Run(folder, device="cpu") as run:
            for step in run.steps(run.shard(range(6)), epochs=1, batches_per_step=2):
                for _ in step:
                    found += [torch.rand(()).item(), random.random(), np.random.rand()]
                    if greedy:
                        torch.rand(3), random.random(), np.random.rand()
                found.append(torch.rand(()).item())
        return found

    plain = draws(tmp_path / "plain", greedy=False)
    assert plain == draws(tmp_path / "greedy", greedy=True)
    assert len(set(plain)) == len(plain)


def test_a_break_before_the_batches_leaves_them_to_the_next_loop(tmp_path):
    with stoker.Run(tmp_path / "broken", device="cpu") as run:
        script = Script(run)
        for step in run.steps(script.batches, batches_per_step=5):
            if run.step == 4:
                break
            script.take(step)
        script.loop(steps=4)
    assert_same_bits(script.model, train(tmp_path / "whole").model)


def test_bf16_covers_the_batches_and_nothing_else(tmp_path):
    with stoker.Run(tmp_path, device="cpu", bf16=True) as run:
        model = run.wrap(nn.Linear(3, 1))
        run.track(model=model)
        for step in run.steps(run.shard([X.float()] * 2), steps=1, batches_per_step=2):
            for x in step:
                assert model(x).dtype == torch.bfloat16
                run.backward(loss_of(model, x))
            assert model(x).dtype == model.weight.grad.dtype == torch.float32


def test_a_step_reads_no_value_from_a_device_until_it_logs(tmp_path):
    """Meta tensors have no values, so any read raises."""
    with stoker.Run(tmp_path, device="cpu", log_every=4) as run:
        model = nn.Linear(3, 1, device="meta")
        run.track(model=model)
        with pytest.raises(RuntimeError, match="meta"):
            for step in run.steps(run.shard([5, 3, 2]), batches_per_step=2):
                for size in step:
                    run.backward(loss_of(model, torch.empty(size, 3, device="meta")), count=size)
                model.zero_grad()
        assert run.step == 4


def test_a_source_of_ones_own_gives_one_batch_a_step(tmp_path):
    class Countdown:
        left = 3

        def __iter__(self):
            while self.left:
                self.left -= 1
                yield self.left
            self.left = 3

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def batches(**length):
        with stoker.Run(tmp_path, device="cpu") as run:
            return [list(step) for step in run.steps(Countdown(), **length)]

    assert batches(steps=2) == [[2], [1]]
    assert batches(steps=3) == [[0]]
    assert batches(epochs=2) == [[2], [1], [0]]
    with pytest.raises(ConfigError, match="each batch of a Countdown is one step"):
        batches(batches_per_step=2)


def test_a_run_leaves_the_process_as_it_found_it(tmp_path):
    def surroundings():
        return print, list(logging.root.handlers), logging.root.level, torch.get_num_threads()

    before = surroundings()
    threads = []
    train(tmp_path, lambda _: threads.append(torch.get_num_threads()), steps=1, threads=3)
    assert (surroundings(), threads) == (before, [3])


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_empty_data_is_refused_rather_than_waited_for(run):
    with pytest.raises(DataError, match="no batch for epoch 1"):
        next(run.steps(run.shard([]), steps=5))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: run.steps(DataLoader(TensorDataset(X))), "Pass it through run.shard"),
        (lambda run: run.steps(run.shard([X]), steps=0), "steps: expected a whole number"),
        (lambda run: run.steps(run.shard([X]), epochs=1.5), "epochs: expected a whole number"),
        (lambda run: run.steps(run.shard([X]), checkpoint_every=0), "checkpoint_every: "),
        (lambda run: run.steps(run.shard([X], fill=False)), "fill=True"),
        (lambda run: run.steps(run.shard([X], world_size=2)), "sharded for 1 ranks"),
        (
            lambda run: [next(run.steps(run.shard([X]))) for _ in run.steps(run.shard([X]))],
            "under way",
        ),
        (lambda run: run.backward(X.sum()), r"inside `for step"),
        (lambda run: run.backward(X), r"found shape \[23, 3\]"),
        (lambda run: run.backward(X.sum(), count=-1), "count of 0 or more"),
        (
            lambda run: [run.backward(X.sum()) for _ in run.steps(run.shard([X]))],
            "inside `for batch",
        ),
        (lambda run: run.track(best=1.5), "best is a float"),
        (lambda run: stoker.Run(run.dir, keep=0), "keep: .* found 0"),
        (lambda run: stoker.Run(run.dir, device="cuda:99"), "needs 100 visible GPUs"),
        (lambda run: stoker.Run(run.dir / "log.txt", device="cpu"), "Could not use .*log.txt"),
    ],
)
def test_misuse_is_named(run, misuse, message):
    with pytest.raises(StokerError, match=message):
        misuse(run)
