import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import stoker
from stoker.errors import CheckpointError, SetupError, StokerError, StokerWarning
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import Script, assert_same_bits, opened, train, train_until_crash

FIRST = "step-00000002"
FILES = ["manifest.json", "state.json", "tensors.safetensors"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole")).model


def test_the_last_few_are_kept(tmp_path):
    train(tmp_path, checkpoint_every=3, keep=2)
    assert toy.checkpoints(tmp_path) == ["step-00000006", "step-00000008"]
    files = sorted((tmp_path / "checkpoints/step-00000008").iterdir())
    assert [file.name for file in files] == FILES
    assert len({file.stat().st_mode for file in files}) == 1


def test_checkpoints_by_the_minute(tmp_path, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def tick(self, _):
            self.now += 25

    clock = Clock()
    for module in ("loop", "checkpoint.checkpointer"):
        monkeypatch.setattr(f"stoker.run.{module}.time", clock)
    train(tmp_path, clock.tick, checkpoint_every=None, checkpoint_minutes=1)
    assert toy.checkpoints(tmp_path) == ["step-00000003", "step-00000006", "step-00000008"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, whole, name, damage):
    train_until_crash(tmp_path, 8)
    damage(tmp_path / "checkpoints/step-00000006" / name)
    with pytest.warns(StokerWarning, match=r"step-00000006 is damaged.*back to step-00000003"):
        assert_same_bits(train(tmp_path).model, whole)
    assert "step-00000006.damaged-1" in toy.checkpoints(tmp_path)


def test_a_run_whose_checkpoints_are_all_damaged_is_left_as_it_is(tmp_path):
    train(tmp_path, steps=4)
    names, rows = toy.checkpoints(tmp_path), toy.rows(tmp_path)
    for name in names:
        flip(tmp_path / "checkpoints" / name / "state.json")
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        train(tmp_path)
    assert (toy.checkpoints(tmp_path), toy.rows(tmp_path)) == (names, rows)


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    train(tmp_path, steps=4)
    (tmp_path / "checkpoints/step-00000004/manifest.json").write_text('{"version": 3}')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        train(tmp_path)


@pytest.mark.filterwarnings("ignore:A step went by without")
def test_a_version_1_checkpoint_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("fixtures") / FIRST, tmp_path / "checkpoints" / FIRST)
    with stoker.Run(tmp_path, device="cpu") as run:
        model, extra = torch.nn.Linear(2, 1), {}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        validation = run.shard(range(7))
        run.track(model=model, optimizer=optimizer, extra=extra)
        assert [list(step) for step in run.steps(run.shard(range(7)), epochs=1)] == [[4, 5], [6]]
    assert (model.weight.tolist(), validation.epoch) == ([[1.0, 2.0]], 3)
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1.5]
    assert extra == {"best": float("inf"), 3: (1, b"a")}


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(tmp_path, whole, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(script):
        if script.run.step == 4:
            monkeypatch.setattr(os, "fsync", no_space)

    with pytest.raises(SetupError, match="step-00000006: No space"):
        train(tmp_path, fill, keep=1)
    monkeypatch.undo()
    assert toy.checkpoints(tmp_path) == ["step-00000003"]
    assert_same_bits(train(tmp_path).model, whole)


def save_past_a_size_limit(folder):
    import resource

    with stoker.Run(folder, device="cpu", keep=1) as run:
        run.track(weights=torch.zeros(100_000))
        run.save()
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(SetupError, match=r"Could not write .*step-00000000-2"):
            run.save()


@needs_fork
def test_a_write_that_the_system_cuts_short_leaves_nothing_behind(tmp_path):
    run_ranks(save_past_a_size_limit, tmp_path).check()
    assert toy.checkpoints(tmp_path) == ["step-00000000"]


def test_a_live_folder_is_locked(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.run.folder._LOCK_SECONDS", 0)
    with stoker.Run(tmp_path, device="cpu") as run:
        script = Script(run).loop(steps=1)
        with pytest.raises(SetupError, match="in use by a live run"):
            stoker.Run(tmp_path, device="cpu")
        script.loop(steps=1)
    assert [row["step"] for row in toy.rows(tmp_path)] == [1, 2]


@pytest.mark.parametrize(
    ("number", "message"),
    [(4, "loss of step 5 is not finite"), (6, r"After step 6, model\.head\.bias is not finite")],
)
def test_divergence_stops_the_run_and_keeps_the_last_good_state(tmp_path, whole, number, message):
    def spoil(script):
        if script.run.step + 1 == number:
            script.model.head.bias.data.fill_(torch.inf)

    with pytest.raises(StokerError, match=f"{message}.*last good checkpoint is .*step-00000003"):
        train(tmp_path, spoil, keep=1)
    assert_same_bits(train(tmp_path).model, whole)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("holder", [nn.ParameterDict, dict])
def test_no_trained_weight_that_is_not_finite_is_saved(tmp_path, holder, value):
    weight, mask = nn.Parameter(torch.zeros(2)), torch.tensor([0, value])
    with pytest.raises(StokerError, match=r"held.*w.* is not finite"), opened(tmp_path) as run:
        run.track(held=holder({"w": weight}), mask=mask)
        run.save()
        weight.data[0] = value
        run.save()
    assert toy.checkpoints(tmp_path) == ["step-00000000"]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stoker.AdamW8bit])
def test_a_finite_loss_with_nan_gradients_stops_the_run(tmp_path, kind):
    with (
        pytest.raises(StokerError, match="step 4 is not finite"),
        opened(tmp_path, checkpoint_every=None) as run,
    ):
        model = nn.Linear(128, 64)
        run.track(model=model, optimizer=(optimizer := kind(model.parameters())))
        for step in run.steps(run.shard([torch.ones(128)]), steps=9):
            for x in step:  # the root of zero has no finite slope
                run.backward((model(x).abs() * (step.number < 3)).sqrt().sum())
            optimizer.step()
            optimizer.zero_grad()


class Wrapper(torch.Tensor):
    """Holds no numbers of its own, like the state of torchao's optimizers."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return args[0]


@pytest.mark.parametrize("value", [Wrapper._make_wrapper_subclass(Wrapper, [2]), object()])
def test_state_that_cannot_be_saved_is_refused_in_the_first_step(tmp_path, value):
    def add_state(script):
        script.optimizer.state[script.model.head.bias]["extra"] = value
        steps.append(script.run.step + 1)

    steps = []
    with pytest.raises(CheckpointError, match="optimizer/state/1/extra: can't save"):
        train(tmp_path, add_state, checkpoint_every=1000)
    assert steps == [1]
