"""The oracle is torch's own scheduler, stepped from the start with the new settings."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from stoker.errors import StokerWarning
from tests.run.scripts import opened, take_steps

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def cosine(optimizer, steps):
    return schedulers.CosineAnnealingLR(optimizer, steps, eta_min=1e-4)


SCHEDULES = {
    "cosine": cosine,
    "polynomial": lambda o, n: schedulers.PolynomialLR(o, n, power=2),
    "linear": lambda o, n: schedulers.LinearLR(o, 1 / n, total_iters=n),
    "step": lambda o, n: schedulers.StepLR(o, n // 2),
    "multistep": lambda o, n: schedulers.MultiStepLR(o, [n // 2, n - 1]),
    "restarts": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n // 2, 2),
    "onecycle": lambda o, n: schedulers.OneCycleLR(o, n / 100, total_steps=n + 1),
    "cyclic": lambda o, n: schedulers.CyclicLR(o, 0.01, 0.1, n // 2),
    "lambda": lambda o, n: schedulers.LambdaLR(o, lambda step: 1 - step / n),
    "sequential": lambda o, n: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=2), cosine(o, n - n // 2)], [n // 2]
    ),
    "chained": lambda o, n: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, n // 2), schedulers.PolynomialLR(o, n)]
    ),
    "another class": lambda o, n: cosine(o, n) if n == 4 else schedulers.StepLR(o, 3),
}


def options(optimizer):
    return [optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]]


def train(folder, make, lr, steps, *, is_late=False, after=lambda optimizer, number: None):
    found = []
    with opened(folder, checkpoint_every=None) as run:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
        scheduler = None if is_late else make(optimizer, steps)
        run.track(model=model, optimizer=optimizer)
        run.track(scheduler=(scheduler := scheduler or make(optimizer, steps)))
        hooks = {
            "before": lambda _: found.extend(options(optimizer)),
            "after": lambda number: after(optimizer, number),
        }
        take_steps(run, model, optimizer, scheduler, steps=steps, **hooks)
    return found


def from_the_start(make, lr, steps):
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=lr)
    scheduler, expected = make(optimizer, steps), []
    for _ in range(steps):
        expected += options(optimizer)
        optimizer.step()
        scheduler.step()
    return expected


@pytest.mark.parametrize("is_late", [False, True], ids=["made before track", "made after"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_changed_schedule_gives_the_rates_of_a_run_that_always_had_it(tmp_path, name, is_late):
    done = 0
    for lr, steps in [(0.1, 4), (0.1, 8), (0.3, 12)]:
        found = train(tmp_path, SCHEDULES[name], lr, steps, is_late=is_late)
        assert found == pytest.approx(from_the_start(SCHEDULES[name], lr, steps)[2 * done :])
        done = steps


def test_the_optimizers_own_rate_means_nothing_under_one_cycle(tmp_path):
    def make(optimizer, _):
        return schedulers.OneCycleLR(optimizer, 0.1, total_steps=20)

    train(tmp_path, make, 1e-3, 3, is_late=True)
    assert train(tmp_path, make, 5e-3, 6, is_late=True) == from_the_start(make, 5e-3, 6)[6:]


def test_a_rate_that_the_script_halved_stays_halved_with_a_warning(tmp_path):
    def make(optimizer, steps):
        return schedulers.ExponentialLR(optimizer, 1 - 1 / steps)

    def halve(optimizer, number):
        optimizer.param_groups[0]["lr"] /= 1 + (number == 2)

    with pytest.warns(StokerWarning, match="where its tracked scheduler gives"):
        train(tmp_path, make, 0.1, 4, after=halve)
    with pytest.warns(StokerWarning, match="doesn't give the saved learning rate"):
        found = train(tmp_path, make, 0.1, 8)
    assert found[0] == pytest.approx(0.1 * (7 / 8) ** 4 / 2)


def test_a_longer_function_inside_a_sequence_applies_at_once(tmp_path):
    def make(optimizer, steps):
        parts = [schedulers.ConstantLR(optimizer), SCHEDULES["lambda"](optimizer, steps)]
        return schedulers.SequentialLR(optimizer, parts, [2])

    train(tmp_path, make, 0.1, 4)
    assert train(tmp_path, make, 0.1, 8) == pytest.approx(from_the_start(make, 0.1, 8)[8:])
