import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ExponentialLR

from stoker.errors import StokerWarning
from tests.run.scripts import opened, take_steps, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.fixture
def run(tmp_path):
    with opened(tmp_path, checkpoint_every=None) as run:
        yield run


def train_tracking(run, choose):
    model = two_layers()
    optimizer = AdamW(model.parameters())
    scheduler = ExponentialLR(optimizer, 0.9)
    run.track(**choose({"model": model, "optimizer": optimizer, "scheduler": scheduler}))
    take_steps(run, model, optimizer, scheduler, steps=1)


@pytest.mark.parametrize(
    "forgotten", [["model"], ["optimizer"], ["scheduler"], ["model", "optimizer"]]
)
def test_what_was_not_tracked_is_named_whatever_else_is(run, forgotten):
    run.track(scaler=torch.amp.GradScaler("cpu"), total=torch.zeros(1))
    with pytest.warns(StokerWarning, match=f"not given the {' or the '.join(forgotten)}\\."):
        train_tracking(run, lambda parts: {n: parts[n] for n in parts if n not in forgotten})


class Trainer(dict):
    def state_dict(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.items()})

    def load_state_dict(self, state):
        raise AssertionError("there is no checkpoint yet")


def test_an_object_of_ones_own_may_hold_everything(run):
    train_tracking(run, lambda parts: {"trainer": Trainer(parts)})
    assert run.step == 1


@pytest.mark.parametrize("forgotten", ["model", "optimizer", "scheduler"])
def test_what_an_object_of_ones_own_leaves_out_is_named(run, forgotten):
    with pytest.warns(StokerWarning, match=f"not given the {forgotten}\\."):
        train_tracking(run, lambda p: {"trainer": Trainer({n: p[n] for n in p if n != forgotten})})


def test_a_second_optimizer_is_named_when_it_first_steps(run):
    model = two_layers()
    first, second = AdamW(model[0].parameters()), SGD(model[1].parameters(), momentum=0.9)
    run.track(model=model, first=first)

    def update_head(number):
        if number >= 4:
            second.step()
        second.zero_grad()

    with pytest.warns(StokerWarning, match=r"another optimizer \(SGD\)") as warned:
        take_steps(run, model, first, after=update_head)
    assert len(warned) == 1


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_second_model_is_named(run, has_optimizer):
    model = run.wrap(two_layers())
    optimizer = SGD((model if has_optimizer else model[0]).parameters())
    run.track(body=model[0], optimizer=optimizer)
    with pytest.warns(StokerWarning, match="2 of the parameters .* wrapped model 1.1"):
        take_steps(run, model, optimizer, steps=1)


def test_a_frozen_layer_needs_no_tracking_until_it_is_unfrozen(run):
    model = two_layers()
    model[0].requires_grad_(False)
    optimizer = SGD(model.parameters())
    run.track(head=dict(model[1].named_parameters()), optimizer=optimizer)
    take_steps(run, model, optimizer, steps=2)
    with pytest.warns(StokerWarning, match="2 of the parameters"):
        take_steps(run, model, optimizer, before=lambda n: model[0].requires_grad_(n > 4))


def test_an_optimizer_inside_a_tracked_one_is_not_named(run):
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.state = inner, inner.state

        def step(self):
            self.inner.step()

    model = nn.Linear(4, 1)
    run.track(model=model, optimizer=(optimizer := Outer(AdamW(model.parameters()))))
    take_steps(run, model, optimizer, steps=2)
    assert len(optimizer.state) == 2


def test_a_buffer_that_changes_but_is_not_persistent_is_named(run):
    model = two_layers()
    for name in ("constant", "total"):
        model.register_buffer(name, torch.zeros(1), persistent=False)
    run.track(model=model, optimizer=(optimizer := SGD(model.parameters())))
    with pytest.warns(StokerWarning, match=r"buffer model\.total changes") as warned:
        take_steps(run, model, optimizer, after=model.total.add_)
    assert len(warned) == 1
