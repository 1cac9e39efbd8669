"""A schedule that no checkpoint holds is told of, and one that follows the step's number is not."""

import pytest
import torch
from torch.optim import SGD, lr_scheduler

from stoker.errors import StokerWarning
from tests.run.checks.test_untracked import Trainer
from tests.run.scripts import opened, take_steps, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, 1, 4),
    "polynomial": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 9),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler(
        [SCHEDULERS["step"](optimizer), SCHEDULERS["linear"](optimizer)]
    ),
}


@pytest.fixture
def run(tmp_path):
    with opened(tmp_path, checkpoint_every=None) as run:
        yield run


def tracked_parts(run, lr=0.01):
    model = two_layers()
    run.track(model=model, optimizer=(optimizer := SGD(model.parameters(), lr=lr)))
    return model, optimizer


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_an_untracked_plateau_is_warned_of_when_it_lowers_the_rate(run, lr):
    model, optimizer = tracked_parts(run, lr)
    scheduler = plateau(optimizer)
    with pytest.warns(StokerWarning, match="fell from 0.01 to 0.001 in step 3") as warned:
        take_steps(run, model, optimizer, after=scheduler.step)
    assert len(warned) == 1


def test_so_is_one_that_steps_between_loops(run):
    model, optimizer = tracked_parts(run)
    scheduler = plateau(optimizer)
    for _ in range(3):
        take_steps(run, model, optimizer, steps=2)
        scheduler.step(1.0)
    with pytest.warns(StokerWarning, match="to 0.001 between two loops"):
        take_steps(run, model, optimizer, steps=2)


def test_one_that_steps_before_the_update_gets_a_line(run, capsys):
    model, optimizer = tracked_parts(run)
    take_steps(run, model, optimizer, before=plateau(optimizer).step)
    assert capsys.readouterr().err.count("no tracked scheduler did that") == 1


@pytest.mark.parametrize("holder", [lambda each: each, lambda each: Trainer(scheduler=each)])
def test_a_tracked_plateau_is_not_warned_of(run, holder):
    model, optimizer = tracked_parts(run)
    run.track(scheduler=holder(scheduler := plateau(optimizer)))
    take_steps(run, model, optimizer, after=scheduler.step)
    assert optimizer.param_groups[0]["lr"] < 0.001


@pytest.mark.parametrize(
    ("kind", "order"),
    [*((kind, 1) for kind in SCHEDULERS), ("step", -1), ("cosine", -1), ("linear", -1)],
)
def test_a_second_scheduler_is_warned_of_unless_it_is_tracked(tmp_path, kind, order):
    def train(folder, second, tracked):
        with opened(tmp_path / folder, checkpoint_every=None) as run:
            model, optimizer = tracked_parts(run)
            schedulers = {"first": SCHEDULERS[kind](optimizer)}
            if second:
                schedulers["second"] = lr_scheduler.MultiStepLR(optimizer, [3])
            run.track(**{name: schedulers[name] for name in tracked})
            take_steps(run, model, optimizer, *list(schedulers.values())[::order])

    train("alone", False, ["first"])
    train("both", True, ["first", "second"])
    with pytest.warns(StokerWarning, match="in step 3, where its tracked scheduler gives"):
        train("one", True, ["first"])


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    "rate",
    [lambda n: 0.01 / n, lambda n: 0.01 if n < 5 else 0.001, lambda n: min(n, 3, 9 - n) / 100],
)
def test_a_rate_that_is_a_function_of_the_step_gets_no_message(tmp_path, capsys, place, rate):
    for steps in (4, 8):
        with opened(tmp_path, checkpoint_every=None) as run:
            model, optimizer = tracked_parts(run)
            hook = {place: lambda n, own=optimizer: own.param_groups[0].update(lr=rate(n))}
            take_steps(run, model, optimizer, steps=steps, **hook)
    assert "learning rate" not in capsys.readouterr().err


def test_a_changed_function_of_a_multiplicative_schedule_is_warned_of(tmp_path):
    def train(steps, factor):
        with opened(tmp_path, checkpoint_every=None) as run:
            model, optimizer = tracked_parts(run)
            scheduler = lr_scheduler.MultiplicativeLR(optimizer, lambda _: factor)
            run.track(scheduler=scheduler)
            take_steps(run, model, optimizer, scheduler, steps=steps)

    train(1, 0.5)
    train(2, 0.5)
    with pytest.warns(StokerWarning, match="rate of 0.0001 by now, .* the saved 0.0025"):
        train(3, 0.1)


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_rate_from_an_untracked_counter_is_warned_of_on_resuming(tmp_path, place):
    def train(steps):
        with opened(tmp_path, checkpoint_every=None) as run:
            model, optimizer = tracked_parts(run)
            rates = (0.01 / count for count in range(1, 9))
            hook = {place: lambda _: optimizer.param_groups[0].update(lr=next(rates))}
            take_steps(run, model, optimizer, steps=steps, **hook)

    train(4)
    with pytest.warns(StokerWarning, match="went back to its values of steps 1 and 2"):
        train(8)
