import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import stoker
from stoker.errors import StokerWarning
from tests.run.scripts import opened, resumes_exactly, take_steps, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.mark.parametrize("loops", [1, 3])
def test_layers_stay_frozen_or_unfrozen(tmp_path, loops):
    def script(run):
        model = two_layers()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)
        model[0].requires_grad_(False)

        def swap(number):
            if number in (2, 5):
                model[0].requires_grad_(number == 2)
                model[1].requires_grad_(number == 5)

        for _ in range(loops):
            take_steps(run, model, optimizer, steps=6 // loops, before=swap)
        return model

    resumes_exactly(script, tmp_path, [3, 4, 6])


def test_a_script_that_now_freezes_other_layers_has_its_way(tmp_path):
    for frozen in (0, 1):
        with opened(tmp_path) as run:
            model = two_layers()
            run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
            model[frozen].requires_grad_(False)
            take_steps(run, model, optimizer, steps=2 + frozen)
    assert [layer.weight.requires_grad for layer in model] == [True, False]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stoker.AdamW8bit])
@pytest.mark.parametrize("how", ["a new group", "between loops", "into a group"])
def test_parameters_that_join_the_optimizer(tmp_path, kind, how):
    def script(run):
        model = two_layers()
        model[0].requires_grad_(False)
        optimizer = kind([p for p in model.parameters() if p.requires_grad], lr=0.1)
        run.track(optimizer=optimizer)
        scheduler = ExponentialLR(optimizer, 0.9)
        run.track(scheduler=scheduler, model=model)

        def join(number):
            if number == 3:
                model[0].requires_grad_(True)
                if how == "into a group":
                    optimizer.param_groups[0]["params"] += model[0].parameters()
                else:
                    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})

        if how == "between loops":
            take_steps(run, model, optimizer, scheduler, steps=2)
            join(3)
            take_steps(run, model, optimizer, scheduler, steps=3)
        else:
            take_steps(run, model, optimizer, scheduler, steps=5, before=join)
        return model

    resumes_exactly(script, tmp_path, [3, 4, 5])


def test_a_new_learning_rate_leaves_an_added_group_its_own(tmp_path):
    for lr, steps in [(0.1, 2), (0.5, 3)]:
        with opened(tmp_path) as run:
            model = two_layers()
            optimizer = torch.optim.SGD(model[1].named_parameters("head"), lr=lr)
            run.track(model=model, optimizer=optimizer)
            added = {"params": model[0].named_parameters(), "lr": 0.01}

            def join(number, optimizer=optimizer, added=added):
                if number == 1:
                    optimizer.add_param_group(added)

            take_steps(run, model, optimizer, steps=steps, before=join)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.01]


def test_a_second_phases_optimizer_does_not_get_the_first_ones_state(tmp_path):
    def script(run):
        run.track(model=(model := two_layers()))
        for _ in range(2):
            run.track(optimizer=(optimizer := torch.optim.AdamW(model.parameters(), lr=0.1)))
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1)
            run.track(scheduler=scheduler)
            take_steps(run, model, optimizer, scheduler, steps=2)
        return model

    resumes_exactly(script, tmp_path, [3, 4])


def test_what_was_tracked_in_a_step_that_is_not_repeated_is_warned_of(tmp_path):
    def start(steps):
        with opened(tmp_path) as run:
            for step in run.steps(run.shard([0]), steps=steps):
                list(step)
                if step.number == 1:
                    run.track(average=nn.Linear(1, 1).requires_grad_(False).state_dict())

    start(2)
    with pytest.warns(StokerWarning, match="holds average, tracked in a step"):
        start(3)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stoker.AdamW8bit])
def test_a_group_that_leaves_the_optimizer_and_comes_back(tmp_path, kind):
    def script(run):
        model = two_layers()
        optimizer = kind([{"params": layer.parameters()} for layer in model], lr=0.1)
        run.track(model=model, optimizer=optimizer)

        def change(number):
            model.zero_grad()
            if number == 2:
                del optimizer.param_groups[0]
            if number == 5:
                optimizer.add_param_group({"params": model[0].parameters()})

        take_steps(run, model, optimizer, before=change)
        return model

    resumes_exactly(script, tmp_path, [3, 4, 6])


def test_a_new_learning_rate_finds_its_group_after_an_earlier_one_was_removed(tmp_path):
    for rates, steps in [((0.1, 0.2), 2), ((0.3, 0.05), 3)]:
        with opened(tmp_path) as run:
            model = two_layers()
            groups = [{"params": model[i].parameters(), "lr": lr} for i, lr in enumerate(rates)]
            run.track(model=model, optimizer=(optimizer := torch.optim.SGD(groups)))
            for step in run.steps(run.shard([0]), steps=steps):
                if step.number == 1:
                    del optimizer.param_groups[0]
    assert [group["lr"] for group in optimizer.param_groups] == [0.05]


def test_a_frozen_layer_whose_gradient_is_zero_rather_than_none(tmp_path):
    def script(run):
        model = two_layers()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)

        def after(number):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            model[0].requires_grad_(number < 2)

        take_steps(run, model, after=after)
        return model

    resumes_exactly(script, tmp_path, [4])
