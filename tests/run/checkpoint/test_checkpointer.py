import random
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import stoker
from stoker.errors import CheckpointError, StokerWarning
from tests.run import toy
from tests.run.scripts import (
    Crash,
    Script,
    assert_resumes_exactly,
    assert_same_bits,
    opened,
    train,
    train_until_crash,
)


def test_a_crash_in_any_step_changes_nothing(tmp_path):
    assert_resumes_exactly(
        lambda run, after: Script(run).loop(after, epochs=3).model, tmp_path, range(1, 10)
    )


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("saves", ["", "before", "after", "before and after"])
def test_a_loop_for_each_epoch_with_work_between_them(tmp_path, saves):
    def script(run, after):
        script = Script(run)
        scheduler = lr_scheduler.ExponentialLR(script.optimizer, 0.5)
        run.track(scheduler=scheduler)
        for epoch in range(3):
            if epoch:
                if "before" in saves:
                    run.save()
                scheduler.step()
                script.model.head.bias.data += torch.rand(())
                if "after" in saves:
                    run.save()
            script.loop(after, epochs=1)
            run.log(val_loss=script.model.head.weight.sum())
        return script.model

    assert_resumes_exactly(script, tmp_path, [2, 4, 4, 4, 6, 7, 7, 9])


def test_a_save_between_loops_that_is_made_only_the_first_time(tmp_path):
    def script(run, after):
        script, best = Script(run), {"epoch": -1}
        run.track(best=best)
        for epoch in range(2):
            script.loop(after, epochs=1)
            script.model.head.bias.data += epoch == 0
            if epoch > best["epoch"]:
                best["epoch"] = epoch
                run.save()
        return script.model

    assert_resumes_exactly(script, tmp_path, [4, 4])


def test_weights_that_are_loaded_after_track_do_not_replace_the_restored_ones(tmp_path):
    def script(run, after):
        script = Script(run)
        script.model.load_state_dict(toy.Model().state_dict())
        return script.loop(after, steps=4).model

    assert_resumes_exactly(script, tmp_path, [3])


def test_an_early_stop_at_the_top_of_the_loop_holds_on_a_rerun(tmp_path):
    def script(run, after):
        script, stop = Script(run), {"now": False}
        run.track(stop=stop)
        for step in run.steps(script.batches):
            if stop["now"]:
                break
            script.take(step)
            stop["now"] = step.number == 3
            after(script)
        script.model.head.bias.data += torch.rand(())
        run.save()
        return script.model

    assert_resumes_exactly(script, tmp_path, [2])


def test_a_second_phase_with_its_own_optimizer_after_an_early_stop(tmp_path):
    def script(run, after):
        script = Script(run)
        for step in run.steps(script.batches, batches_per_step=2):
            script.take(step)
            after(script)
            if step.number == 4:
                break
        script.optimizer = torch.optim.SGD(script.model.head.parameters(), lr=0.01, momentum=0.9)
        run.track(optimizer=script.optimizer)
        return script.loop(after, steps=4).model

    assert_resumes_exactly(script, tmp_path, range(1, 9))


SCHEDULERS = {
    "multistep": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 8),
    "onecycle": lambda o: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=9),
    "onecycle warm-up": lambda o: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=90),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 8)], [5]
    ),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
}


def scheduled(run, kind, after, lr=1e-2, steps=8):
    script = Script(run, lr=lr)
    scheduler = SCHEDULERS[kind](script.optimizer)
    run.track(scheduler=scheduler)

    def advance(script):
        scheduler.step(*[1.0] * (kind == "plateau"))
        after(script)

    return script.loop(advance, steps=steps)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_made_after_its_optimizer_was_tracked(tmp_path, kind):
    assert_resumes_exactly(
        lambda run, after: scheduled(run, kind, after).model, tmp_path, [2, 4, 7]
    )


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_new_learning_rate_moves_the_whole_schedule_once(tmp_path, kind):
    def rates(folder, *parts):
        for lr, steps in parts:
            with opened(folder, log_every=1) as run:
                model = nn.Linear(1, 1)
                optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
                scheduler = SCHEDULERS[kind](optimizer)
                run.track(model=model, scheduler=scheduler, optimizer=optimizer)
                for step in run.steps(run.shard([torch.ones(1)]), steps=steps):
                    for x in step:
                        run.backward(model(x).sum())
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step(*[1.0] * (kind == "plateau"))
        return [row["lr"] for row in toy.rows(folder)]

    changed = rates(tmp_path / "changed", (0.1, 3), (0.5, 6), (0.5, 8))
    assert changed[3:] == pytest.approx(rates(tmp_path / "new", (0.5, 8))[3:])
    assert "Changed optimizer.param_groups[0]." in (tmp_path / "changed/log.txt").read_text()


def test_a_new_learning_rate_reaches_a_scheduler_that_is_made_later(tmp_path):
    for lr, steps in [(0.01, 3), (0.08, 6)]:
        with opened(tmp_path, log_every=1) as run:
            scheduled(run, "lambda", lambda _: None, lr, steps)
    assert [row["lr"] for row in toy.rows(tmp_path)][3:] == pytest.approx([0.03, 0.04, 0.05])


def test_generators_tensors_dicts_and_a_scaler_are_tracked(tmp_path):
    def script(run, after):
        own = torch.Generator().manual_seed(1), np.random.default_rng(1), np.random.RandomState(1)
        plain, total, best = random.Random(1), torch.zeros(()), {"count": 0}
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        script = Script(run)
        run.track(a=own[0], b=own[1], c=own[2], d=plain, total=total, best=best, scaler=scaler)
        for step in run.steps(script.batches, steps=6):
            for index, x, _ in step:
                run.backward(script.model(index, x).mean(), scaler=scaler)
            scaler.step(script.optimizer)
            scaler.update()
            script.optimizer.zero_grad()
            total += torch.rand((), generator=own[0]) + own[1].random() + own[2].rand()
            best["count"] += plain.randrange(100)
            run.log(total=total, scale=scaler.get_scale(), **best)
            after(script)
        return script.model

    assert_resumes_exactly(script, tmp_path, [3, 6])


@pytest.mark.parametrize("loops", [1, 3])
def test_loaders_beside_the_loops_own_resume_too(tmp_path, loops):
    def script(run, after):
        script = Script(run)
        validation = run.shard(DataLoader(toy.Augmented(5), batch_size=2))
        unlabelled = run.shard(DataLoader(toy.Augmented(9), batch_size=2, shuffle=True))

        def score():
            return sum(x.sum() for _, x, _ in validation)

        def work(script):
            extra = next(iter(unlabelled), None) or next(iter(unlabelled))
            script.model.head.bias.data += score() + extra[1].sum()
            after(script)

        for _ in range(loops):
            script.loop(work, steps=9 // loops)
            run.log(val_loss=score())
        return script.model

    assert_resumes_exactly(script, tmp_path, [2, 4, 6, 7, 9])


def test_other_validation_data_starts_anew_and_is_not_refused(tmp_path):
    for steps, size in [(2, 5), (3, 6)]:
        with opened(tmp_path) as run:
            validation = run.shard(DataLoader(range(size)))
            Script(run).loop(lambda _, batches=validation: list(batches), steps=steps)
    assert validation.epoch == 1


def train_with(folder, kinds):
    """Three steps with each kind of optimizer in turn, each resuming from the one before."""
    for number, kind in enumerate(kinds, 1):
        with opened(folder) as run:
            model = nn.Linear(128, 64)
            optimizer = kind(model.parameters(), lr=1e-2)
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
            run.track(model=model, optimizer=optimizer, scheduler=scheduler)
            for step in run.steps(run.shard([1]), steps=3 * number):
                for _ in step:
                    run.backward(model(torch.randn(32, 128)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return model.weight


def test_a_run_switches_to_the_8_bit_optimizer_and_back(tmp_path):
    exact = train_with(tmp_path / "a", [torch.optim.AdamW] * 3)
    mixed = train_with(tmp_path / "b", [torch.optim.AdamW, stoker.AdamW8bit, torch.optim.AdamW])
    assert 0 < (mixed - exact).abs().mean() < 2e-4  # a step moves a weight by about 5e-3
    log = (tmp_path / "b" / "log.txt").read_text()
    assert "optimizer: AdamW -> AdamW8bit" in log
    assert "optimizer: AdamW8bit -> AdamW" in log


@pytest.mark.parametrize(
    "kinds", [(torch.optim.SGD, stoker.AdamW8bit), (stoker.AdamW8bit, torch.optim.SGD)]
)
def test_a_switch_to_or_from_another_family_is_refused(tmp_path, kinds):
    with pytest.raises(CheckpointError, match="tracked as optimizer"):
        train_with(tmp_path, kinds)


def test_a_model_loads_from_a_checkpoint_outside_any_run(tmp_path):
    trained, model = train(tmp_path, steps=2).model, toy.Model()
    stoker.load_weights(model, tmp_path / "checkpoints/step-00000002", rename="model/{}".format)
    assert_same_bits(model, trained)


def test_the_8_bit_optimizer_resumes(tmp_path):
    def script(run, after):
        model = nn.Linear(128, 64)
        optimizer = stoker.AdamW8bit(model.parameters())
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(run.shard([1]), steps=4):
            for _ in step:
                run.backward(model(torch.randn(128)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            after(SimpleNamespace(run=run))
        return model

    assert_resumes_exactly(script, tmp_path, [3])


@pytest.mark.parametrize(
    "place", ["before the batches", "amid them", "after them", "after a break"]
)
def test_save_is_exact_wherever_it_is_called(tmp_path, place):
    with suppress(Crash), opened(tmp_path / "saved", checkpoint_every=None) as run:
        script = Script(run)
        for step in run.steps(script.batches, batches_per_step=5):
            if run.step == 3 and place in ("before the batches", "after a break"):
                if place == "before the batches":
                    run.save()
                break
            if run.step == 3:
                raise Crash
            for batch in step:
                script.backward(batch)
                if place == "amid them":
                    assert run.save() is None
            if place == "after them":
                assert run.save().is_dir()  # and the step's end saves again, as this was too early
            script.optimizer.step()
            script.optimizer.zero_grad()
        if place == "after a break":
            run.save()
    resumed = train(tmp_path / "saved")
    assert len(resumed.seen) == 85
    assert_same_bits(resumed.model, train(tmp_path / "whole").model)


def test_save_and_break_keeps_the_step(tmp_path):
    with opened(tmp_path / "saved", checkpoint_every=None) as run:
        script = Script(run)
        for step in run.steps(script.batches, batches_per_step=5):
            script.take(step)
            assert run.save().name == "step-00000001"
            break
    assert_same_bits(train(tmp_path / "saved").model, train(tmp_path / "whole").model)


def test_a_finished_run_says_so_and_a_longer_one_goes_on(tmp_path, capsys):
    train(tmp_path / "longer", steps=4)
    assert train(tmp_path / "longer", steps=4).seen == []
    assert "already finished, at step 4" in capsys.readouterr().err
    assert_same_bits(train(tmp_path / "longer").model, train(tmp_path / "whole").model)


def test_compiling_any_part_of_a_model_leaves_its_checkpoint_usable(tmp_path):
    def model():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})

    first, second = model(), model()
    first["module"] = torch.compile(first["module"], backend="eager")
    for each in (first, torch.compile(second, backend="eager")):
        with opened(tmp_path) as run:
            run.track(model=each)
            run.save()
    assert torch.equal(first["module"].weight, second["module"].weight)


def test_the_stored_step_size_is_kept(tmp_path):
    train_until_crash(tmp_path / "kept", 5)
    with opened(tmp_path / "kept") as run:
        Script(run).loop(steps=6, batches_per_step=None)
    with (
        pytest.warns(StokerWarning, match="Keeping batches_per_step=5"),
        opened(tmp_path / "kept") as run,
    ):
        script = Script(run).loop(steps=8, batches_per_step=2)
    assert_same_bits(script.model, train(tmp_path / "whole").model)


def with_sgd(run):
    run.track(optimizer=torch.optim.SGD(toy.Model().parameters(), lr=0.1))


def with_another_name(run):
    run.track(network=toy.Model())
    next(run.steps(run.shard([1])))


@pytest.mark.parametrize(
    ("script", "seed", "message"),
    [
        (lambda run: Script(run, hidden=8), 0, r"(?s)tracked as model.*head.weight.*1, 16.*1, 8"),
        (lambda run: Script(run, size=46).loop(steps=8), 0, r"(?s)step-00000004: .*45"),
        (Script, 1, "seed 0, not 1"),
        (with_sgd, 0, "tracked as optimizer.*betas"),
        (with_another_name, 0, "holds model, optimizer, which would be lost"),
    ],
    ids=["shape", "data", "seed", "optimizer", "name"],
)
def test_another_run_is_refused_with_the_difference(tmp_path, script, seed, message):
    train(tmp_path, steps=4)
    with pytest.raises(CheckpointError, match=message), opened(tmp_path, seed=seed) as run:
        script(run)
    assert toy.checkpoints(tmp_path) == ["step-00000003", "step-00000004"]


def test_something_newly_tracked_starts_anew_with_a_warning(tmp_path):
    train(tmp_path, steps=4)
    with pytest.warns(StokerWarning, match="no state for average"), opened(tmp_path) as run:
        run.track(average=toy.Model())
        Script(run).loop(steps=5)


@pytest.mark.parametrize("loops", [1, 3])
def test_a_resume_loads_each_object_once(tmp_path, loops):
    class Scheduler(lr_scheduler.ExponentialLR):
        def load_state_dict(self, state):
            loads.append("scheduler")
            super().load_state_dict(state)

    for last_loop_steps in (1, 2):
        loads = []
        with opened(tmp_path) as run:
            model = nn.Linear(1, 1)
            optimizer = torch.optim.AdamW(model.parameters())
            model.register_load_state_dict_post_hook(lambda *_, to=loads: to.append("model"))
            optimizer.register_load_state_dict_post_hook(lambda _, to=loads: to.append("optimizer"))
            run.track(model=model, optimizer=optimizer, scheduler=Scheduler(optimizer, 0.5))
            for steps in [1] * (loops - 1) + [last_loop_steps]:
                for step in run.steps(run.shard([torch.ones(1)]), steps=steps):
                    for x in step:
                        run.backward(model(x).sum())
                    optimizer.step()
                    optimizer.zero_grad()
    assert loads == ["model", "optimizer", "scheduler"]
    assert run.step == loops + 1


@pytest.mark.filterwarnings("ignore:.*and now cast to")
def test_an_optimizer_follows_a_model_that_is_cast_before_its_scheduler_is_tracked(tmp_path):
    for steps, dtype in [(1, torch.float32), (2, torch.float64)]:
        with opened(tmp_path) as run:
            model = nn.Linear(1, 1)
            optimizer = torch.optim.AdamW(model.parameters())
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
            run.track(model=model, optimizer=optimizer)
            model.to(dtype)
            run.track(scheduler=scheduler)
            for step in run.steps(run.shard([1]), steps=steps):
                for _ in step:
                    run.backward(model(torch.ones(1, dtype=dtype)).sum())
                optimizer.step()
                optimizer.zero_grad()
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float64


def test_a_finished_run_gives_its_loader_the_stored_step_size(tmp_path):
    for _ in ("to finish", "when finished"):
        with opened(tmp_path) as run:
            script = Script(run).loop(steps=2, batches_per_step=5)
        assert script.batches.batches_per_step == 5
