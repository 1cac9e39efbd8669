import pytest
import torch
from torch.optim import lr_scheduler

from stoker import AdamW8bit
from stoker.run.recipe.optimizer import learning_rate, make_optimizer
from stoker.run.schema import OptimSettings

TORCH_SCHEDULES = {
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, factor=1),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, step_size=7, gamma=0.5),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.01, total_iters=30),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30, eta_min=0.02),
}


@pytest.mark.parametrize("schedule", TORCH_SCHEDULES)
@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (4, 4), (0.25, 10)])
def test_schedules_follow_torchs_after_the_warmup(schedule, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = TORCH_SCHEDULES[schedule](optimizer)
    expected = torch.linspace(0, 2, steps + 1)[1:].tolist()
    for _ in range(30):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    settings = OptimSettings(
        lr=2, schedule=schedule, warmup=warmup, final_lr=0.02, step_size=7, gamma=0.5
    )
    rates = [learning_rate(settings, step, 30 + steps) for step in range(30 + steps)]
    assert rates == pytest.approx(expected)


def test_the_ends_of_schedules():
    thirds = OptimSettings(lr=1, schedule="step", final_lr=0.05)
    assert [learning_rate(thirds, step, 6) for step in range(6)] == [1, 1, 0.1, 0.1, 0.05, 0.05]
    assert learning_rate(OptimSettings(lr=1), 0, 1) == 1
    assert learning_rate(OptimSettings(lr=1, final_lr=0.5), 15, 10) == 0.5
    assert learning_rate(OptimSettings(lr=1, warmup=100), 9, 10) == 0.1


@pytest.mark.parametrize(("name", "kind"), [("adamw", torch.optim.AdamW), ("adamw8bit", AdamW8bit)])
def test_each_setting_reaches_the_optimizer(name, kind):
    options = {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.3}
    groups = [{"params": [torch.ones(2)]}, {"params": [torch.ones(2)], "weight_decay": 0.0}]
    optimizer = make_optimizer(groups, OptimSettings(name=name, **options))
    assert type(optimizer) is kind
    found = [{key: group[key] for key in options} for group in optimizer.param_groups]
    assert found == [options, options | {"weight_decay": 0.0}]
