from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from stoker.config import load_config
from stoker.nnue import BatchLoader
from stoker.nnue.train import int16
from stoker.nnue.train.config import NnueConfig
from tests.nnue.train.runs import DEMO_GAMES
from tests.run.processes import stoker_train, train_through_kills

DEEP = ["model.layers=[8,8]", "model.pairwise=true", "model.mirror=true", "model.pawn_pairs=true"]
BUCKETS = ["model.output_buckets=4", f"model.king_buckets={[0, 1] * 16}"]
CONSTANT = "optim.schedule=constant"


def is_same(first, second):
    return all(torch.equal(first.weights[name], second.weights[name]) for name in first.weights)


def test_auto_is_int16_and_learns_as_float32_does(train):
    auto, integer, floats = (
        train(f"model.arithmetic={name}", name=name, length="train.steps=40")
        for name in ("auto", "int16", "float32")
    )
    assert is_same(auto, integer)
    assert not is_same(auto, floats)
    assert auto.last("val_loss") == pytest.approx(floats.last("val_loss"), rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [*DEEP, *BUCKETS, "model.psqt=true"],
        *(
            pytest.param([f"optim.name={n}"], marks=pytest.mark.slow)
            for n in ("adamw8bit", "ranger")
        ),
    ],
)
def test_1_2_and_5_threads_give_the_same_final_bits(train, settings):
    one, *others = (
        train(
            *settings, f"run.threads={n}", "model.hidden=136", "data.batch_size=3000", name=f"{n}"
        )
        for n in (1, 2, 5)
    )
    for other in others:
        assert_close(other.weights, one.weights, rtol=0, atol=0)
        assert other.logged("loss") == one.logged("loss")
        assert other.logged("val_loss") == one.logged("val_loss")


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(train):
    settings = [*DEEP, *BUCKETS, CONSTANT, "model.psqt=true", "train.average_from=2"]
    whole = train(*settings, name="whole")
    train(*settings, length="train.steps=4")
    resumed = train(*settings, "run.threads=5")
    assert is_same(resumed, whole)
    assert "Warning" not in resumed.result.stderr


@pytest.mark.slow
def test_two_ranks_train_as_one_though_the_last_batch_leaves_one_empty(train, games, tmp_path):
    with BatchLoader(games, 1 << 16) as loader:
        positions = sum(map(len, loader))
    steps = next(count for count in range(2, positions) if positions % count == 1)
    settings = [*DEEP, "model.psqt=true", "data.validation=0", "optim.eps=1e-4", CONSTANT]
    settings += [f"data.batch_size={positions // steps}", "model.arithmetic=int16"]
    one = train(*settings, length="train.epochs=1")
    assert (len(one.logged("loss")), one.last("samples")) == (steps + 1, positions)
    command = [tmp_path / "small.yaml", f"data.train={games}", f"run.dir={tmp_path / 'two'}"]
    stoker_train(*command, *settings, "train.epochs=1", world_size=2).check()
    assert_close(load_file(tmp_path / "two/model.safetensors"), one.weights, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "kills"), [("adamw", 2), ("ranger", 0), ("adamw8bit", 0)])
def test_three_ranks_have_the_bits_and_the_log_of_one(train, games, tmp_path, optimizer, kills):
    """The epoch's last batch leaves some empty."""
    with BatchLoader(games, 1 << 16) as loader:
        positions = sum(map(len, loader))
    size = next(size for size in range(positions // 12, 2, -1) if positions % size in (1, 2))
    settings = [*BUCKETS, "model.mirror=true", "data.validation=0", f"data.batch_size={size}"]
    settings += [f"optim.name={optimizer}", "train.average_from=3", "run.checkpoint_every=3"]
    one = train(*settings, length="train.epochs=1")
    three = replace(one, dir=tmp_path / "three")
    command = [tmp_path / "small.yaml", f"data.train={games}", f"run.dir={three.dir}", *settings]
    outcome = train_through_kills(*command, "train.epochs=1", kills=kills, world_size=3)
    assert not any("Warning" in output for output in outcome.outputs)
    assert is_same(three, one)
    assert (three.logged("samples"), three.last("samples")) == (one.logged("samples"), positions)
    assert three.logged("loss") == pytest.approx(one.logged("loss"), rel=1e-6)


def test_a_run_that_began_in_float32_carries_on_in_it(train, monkeypatch):
    floats = train(CONSTANT, "model.arithmetic=float32", name="floats")
    with monkeypatch.context() as patch:
        patch.setattr(int16, "MAX_WORKSPACE_BYTES", 1000)
        train(CONSTANT, length="train.steps=4")
    train(CONSTANT, length="train.steps=7")
    assert 'model.arithmetic: "auto" -> "int16"' in train.error(CONSTANT, "model.arithmetic=int16")
    resumed = train(CONSTANT)
    assert is_same(resumed, floats)
    assert "Warning" not in resumed.result.stderr


@pytest.mark.parametrize(
    ("name", "settings", "factor"),
    [
        ("nnue-demo", ["export.qa=181"], 181),
        ("nnue-demo", ["export.qa=403", "export.layout=float"], 403),
        ("nnue-stockfish15", [], 127),
        ("nnue-threats", [], 255),
    ],
)
def test_the_layout_gives_the_factor(name, settings, factor):
    config = load_config(DEMO_GAMES.with_name(f"{name}.yaml"), *settings, schema=NnueConfig)
    assert int16.int16_factor(config, torch.device("cpu"), was_float=False) == factor
    assert int16.int16_factor(config, torch.device("cuda"), was_float=False) is None


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("model.activation=relu", "a clipped activation"), ("model.layers=[200]", "up to 128 wide")],
)
def test_auto_takes_float32_where_int16_is_refused(train, setting, reason):
    message = train.error(setting, "model.arithmetic=int16", name="int16")
    assert message.startswith("model.arithmetic is int16, but") and reason in message
    assert is_same(train(setting), train(setting, "model.arithmetic=float32", name="floats"))
