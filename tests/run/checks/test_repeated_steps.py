import itertools
from contextlib import suppress

import pytest
import torch

from stoker.errors import StokerWarning
from tests.run.scripts import Crash, opened, take_steps, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def train(folder, *, crash=None, forgets=False, lr=0.1, steps=12, **settings):
    """With `forgets`, the weights depend on a counter that is not tracked."""
    settings = {"checkpoint_every": 4, "log_every": 1} | settings
    with suppress(Crash), opened(folder, **settings) as run:
        model, counter = two_layers(), itertools.count(1)
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), lr)))

        def after(number):
            model[1].bias.data += 1e-3 * (next(counter) if forgets else number)
            if number == crash:
                raise Crash

        take_steps(run, model, optimizer, steps=steps, after=after)
    return run.step


def test_the_first_loss_that_differs_from_the_log_is_named_once(tmp_path):
    train(tmp_path, crash=8, forgets=True)
    with pytest.warns(StokerWarning, match="not exact: the loss logged at step 6 was") as warned:
        train(tmp_path, forgets=True)
    assert len(warned) == 1


def test_an_exact_resume_is_not_warned_of_wherever_it_saves(tmp_path):
    train(tmp_path, crash=16, steps=20, checkpoint_every=8, log_every=5)
    assert train(tmp_path, steps=20, checkpoint_every=1, log_every=5) == 20


@pytest.mark.parametrize("change", [{"lr": 0.2}, {"steps": 13}, {"log_every": 2}, {"bf16": True}])
def test_rows_from_other_settings_are_not_compared(tmp_path, change):
    train(tmp_path, crash=8, forgets=True)
    train(tmp_path, crash=8, **change)  # which saves nothing, but leaves its rows
    assert train(tmp_path) == 12


def test_a_run_that_saved_nothing_may_start_again_as_another(tmp_path):
    train(tmp_path, crash=3)
    assert train(tmp_path, seed=1) == 12
