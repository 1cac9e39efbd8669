import copy
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

from stoker.errors import CheckpointError
from tests.run.scripts import opened, resumes_exactly, take_steps, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

HOLDERS = {
    "dict": lambda model: dict(model.named_parameters()),
    "list": lambda model: list(model.parameters()),
    "nested": lambda model: {"layers": [(each.weight, {"b": each.bias}) for each in model]},
    "state_dict": lambda model: model.state_dict(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_models_tensors_are_filled_in_place(tmp_path, holder):
    def script(run):
        model = two_layers()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        run.track(weights=HOLDERS[holder](model), optimizer=optimizer)
        take_steps(run, model, optimizer, steps=4)
        return model

    resumes_exactly(script, tmp_path, [2, 3])


@pytest.mark.parametrize("holder", ["dict", "state_dict"])
def test_best_weights_that_began_as_the_models_own_do_not_overwrite_it(tmp_path, holder):
    def script(run):
        model = two_layers()
        optimizer, best = (
            torch.optim.SGD(model.parameters(), 0.1),
            {"weights": HOLDERS[holder](model)},
        )
        run.track(model=model, optimizer=optimizer, best=best)

        def keep(number):
            if number == 2:
                best["weights"] = copy.deepcopy(model.state_dict())

        take_steps(run, model, optimizer, after=keep)
        return model

    resumes_exactly(script, tmp_path, [2, 4, 5])


def test_keys_come_back_as_they_were_and_inner_objects_stay_the_scripts_own(tmp_path):
    def start(steps, **added):
        inner = [], defaultdict(int, gone=1), np.zeros(2), deque(maxlen=2), set()
        state = {"warm-up": True, "inner": inner, **added}
        history, counts, array, recent, seen = inner
        with opened(tmp_path) as run:
            run.track(state=state)
            for step in run.steps(run.shard([0]), steps=steps):
                if step.number == 1:
                    del state["warm-up"], counts["gone"]
                    state["new"] = nn.Parameter(torch.ones(1))
                history.append(step.number)
                recent.append(step.number)
                seen.add(step.number)
                counts[step.number % 2] += 1
                array += 1
        return state, inner

    start(1)
    start(2)
    state, (history, counts, array, recent, seen) = start(3, added_to_the_script=5)
    assert list(state) == ["inner", "new", "added_to_the_script"]
    assert (history, counts, array.tolist()) == ([1, 2, 3], {1: 2, 0: 1}, [3, 3])
    assert (list(recent), seen) == ([2, 3], {1, 2, 3})
    assert isinstance(state["new"], nn.Parameter)


def test_a_key_that_the_code_between_loops_adds_again_stays_deleted(tmp_path):
    for last_steps in (1, 2):
        with opened(tmp_path) as run:
            run.track(state=(state := {}))
            for _ in run.steps(run.shard([0]), steps=1):
                pass
            state["pending"] = True
            for step in run.steps(run.shard([0]), steps=last_steps):
                assert state.pop("pending", False) == (step.number == 2)
    assert run.step == 3


def test_a_parameter_of_another_shape_is_refused(tmp_path):
    with opened(tmp_path) as run:
        run.track(lora={"a": nn.Parameter(torch.ones(1))})
        run.save()
    with (
        pytest.raises(CheckpointError, match=r"\['a'\] was \[1\], and is \[2\]"),
        opened(tmp_path) as run,
    ):
        run.track(lora={"a": nn.Parameter(torch.ones(2))})


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "model last"])
@pytest.mark.parametrize("change", ["pop", "point at another", "append", "copy"])
def test_a_parameter_is_never_filled_with_the_value_of_another(tmp_path, change, order):
    def script(run):
        model = two_layers()
        optimizer, held = torch.optim.SGD(model.parameters(), 0.1), [model[0].weight, model[0].bias]
        run.track(**dict([("model", model), ("held", held)][::order]), optimizer=optimizer)

        def after(number):
            if number == 2 and change == "pop":
                held.pop(0)
            elif number == 2 and change == "append":
                held.append(model[1].weight)
            elif number == 2:
                held[0] = copy.deepcopy(held[0]) if change == "copy" else model[1].weight
            for each in held:
                each.data *= 0.9

        take_steps(run, model, optimizer, after=after)
        return model

    resumes_exactly(script, tmp_path, [3, 5])


def test_tensors_that_change_places_stay_the_scripts_own(tmp_path):
    for steps in (1, 2, 3, 4):
        first, second = torch.zeros(()), torch.zeros(())
        with opened(tmp_path) as run:
            run.track(state=(state := {"turns": [first, second]}))
            for step in run.steps(run.shard([0]), steps=steps):
                state["turns"][0] += step.number
                state["turns"].reverse()
    assert (first, second) == (1 + 3, 2 + 4)


def test_a_restored_list_that_the_script_takes_out_stays_the_tracked_one(tmp_path):
    with opened(tmp_path) as run:
        run.track(state=(state := {"numbers": None}))
        for _ in run.steps(run.shard([0]), steps=1):
            state["numbers"] = [1]
    with opened(tmp_path) as run:
        run.track(state=(state := {"numbers": None}))
        numbers = state["numbers"]
        for _ in run.steps(run.shard([0]), steps=2):
            numbers.append(2)
    assert state == {"numbers": [1, 2]}
