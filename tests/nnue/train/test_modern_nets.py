"""Feature sets, heads and layouts through `stoker train`."""

import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker.nnue import BatchLoader, Network
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.train.clipping import find_unsafe_clip
from stoker.run.recipe.recipe import load_recipe
from tests.nnue.export.nets import MIRRORED_TABLE, random_fens, random_weights
from tests.nnue.train.runs import stoker_command
from tests.run.processes import stoker_train, train_through_kills

TAIL = ["model.layers=[4, 4]", "model.pairwise=true", "model.activation=crelu"]
FROZEN = "optim.lr=1e-30"
OWN_CODE = """
import numpy as np
import torch
from torch import nn
from stoker.nnue import FeatureSet

OCCUPIED = FeatureSet(64, 64, lambda boards: np.where(boards < 0, -1, np.arange(64)))
EMPTY = FeatureSet(64, 64, lambda boards: np.where(boards < 0, np.arange(64), -1))

class Head(nn.Linear):
    def __init__(self, inputs):
        super().__init__(inputs, 1)

    def forward(self, values, batch):
        return super().forward(values.tanh())

class Normed(Head):
    def __init__(self, inputs):
        super().__init__(inputs)
        self.norm = nn.BatchNorm1d(inputs)
        self.register_buffer("ceiling", torch.tensor(torch.inf))

    def forward(self, values, batch):
        return super().forward(self.norm(values).minimum(self.ceiling), batch)

class Scored(Head):
    def forward(self, values, batch):
        return super().forward(values, batch)[:, 0] + batch.score / 400
"""


def evaluations(net, *options):
    result = stoker_command("nnue", "eval", net, *random_fens()[:20], *options)
    return list(map(int, result.stdout.split())) or result.stderr


@pytest.mark.parametrize(
    "settings",
    [
        ["nnue-threats", "model.hidden=8", "model.pawn_pairs=true", "loss.l1=0.01"],
        ["nnue-stockfish15", "model.hidden=8", "export.layout=float"],
        pytest.param(["nnue-stockfish15"], marks=pytest.mark.slow),
        pytest.param(["nnue-threats", "model.skip=add"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_killed_run_ends_with_the_same_net(settings, games, tmp_path):
    command = [*settings, f"data.train={games}", "data.batch_size=128", "train.steps=12"]
    command += ["run.checkpoint_every=3", "run.device=cpu", "run.threads=1"]
    stoker_train(*command, f"run.dir={tmp_path / 'unbroken'}").check()
    train_through_kills(*command, f"run.dir={tmp_path / 'killed'}", kills=2)
    for name in ("model.safetensors", "quantised.bin"):
        first, second = ((tmp_path / run / name).read_bytes() for run in ("unbroken", "killed"))
        assert first == second


def test_a_layout_that_does_not_fit_is_refused_before_training(train, tmp_path):
    assert "needs model.hidden: 1024, not 16" in train.error("export.layout=Stockfish15")
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_constant_that_the_layout_would_ignore_is_refused(train):
    message = train.error(*TAIL, "export.layout=float-tail", "export.qa=181")
    assert "export.qa is for the layout bullet" in message


def test_training_applies_the_layouts_clips_and_each_layers_own(train):
    clips = ["model.clip=1.5", "model.layer_clips=[null, 0.25, null]", "optim.lr=2"]
    run = train(*TAIL, *clips, "model.pawn_pairs=true", "export.layout=integer-tail")
    largest = {name: tensor.abs().max().item() for name, tensor in run.weights.items()}
    assert largest["input.weight"] == 1.5
    assert largest["features.pawn_pairs"] == pytest.approx(128 / 255)
    assert largest["layers.0.weight"] == pytest.approx((255 / 256) ** 2, rel=0.01)
    assert largest["layers.1.weight"] == 0.25
    assert largest["layers.2.bias"] > 1.5 or largest["layers.2.weight"] > 1.5


def test_a_net_goes_to_another_layout_and_back_into_training(train, tmp_path):
    run = train(*TAIL, "export.layout=float-tail")
    exact, again = tmp_path / "exact.bin", tmp_path / "again.bin"
    stoker_command("nnue", "export", run.dir, "-o", exact, "--layout", "float")
    stoker_command("nnue", "export", exact, "-o", again, "--layout", "float-tail")
    assert again.read_bytes() == (run.dir / "quantised.bin").read_bytes()
    assert evaluations(exact) == pytest.approx(evaluations(again), abs=5)

    expected = evaluations(again)
    again.with_name("again.bin.json").unlink()
    options = ["--layers", "4,4", "--pairwise", "--activation", "crelu", "--layout", "float-tail"]
    assert evaluations(again, *options) == expected
    assert "--qa is for the layout bullet" in evaluations(again, *options, "--qa", "100")
    second = train(*TAIL, "export.layout=float-tail", f"model.init={again}", FROZEN, name="second")
    assert (second.dir / "quantised.bin").read_bytes() == again.read_bytes()


def test_the_win_rate_model_is_nnue_pytorchs(train, games):
    loss = ["loss.win_rate_model=true", "loss.scale=600", "loss.wdl=0.25", "loss.power=2.5"]
    run = train(*loss, "loss.l1=0.5", f"data.validation={games}")
    network = Network(16)
    network.load_state_dict(run.weights)
    with BatchLoader(games, 1 << 17) as loader:
        (batch,) = loader

    def expected(score, scaling):
        return (1 + ((score - 270) / scaling).sigmoid() - ((-score - 270) / scaling).sigmoid()) / 2

    target = 0.75 * expected(batch.score, 380) + 0.25 * batch.result
    errors = (expected(600 * network(batch), 340) - target).abs() ** 2.5
    assert run.last("val_loss") == pytest.approx(errors.mean().item(), rel=1e-4)
    assert run.logged("loss")[1] > train(*loss, name="unpenalised").logged("loss")[1] + 0.01


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    (tmp_path / "own_net.py").write_text(OWN_CODE)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_net", None)


def test_a_users_features_are_trained_and_exported_but_no_net_imports_them(train, own_code):
    run = train("model.custom_features=own_net:OCCUPIED")
    assert run.weights["features.custom0"].shape == (64, 16)
    del sys.modules["own_net"]
    assert "only if you name them too" in evaluations(run.dir)
    assert "own_net" not in sys.modules
    assert len(set(evaluations(run.dir, "--custom-features", "own_net:OCCUPIED"))) > 10


def test_a_net_with_a_users_features_goes_to_another_layout(train, own_code, tmp_path):
    run, named = (
        train("model.custom_features=own_net:OCCUPIED"),
        "--custom-features=own_net:OCCUPIED",
    )
    stoker_command("nnue", "export", run.dir, "-o", "exact.bin", "--layout", "float")
    command = ["nnue", "export", "exact.bin", "-o", "again.bin", "--layout", "bullet"]
    assert "only if you name them too" in stoker_command(*command).stderr
    stoker_command(*command, named)
    assert Path("again.bin").read_bytes() == (run.dir / "quantised.bin").read_bytes()


def test_starting_from_other_custom_features_brings_a_warning(train, own_code):
    first = train("model.custom_features=own_net:OCCUPIED", length="train.steps=1")
    changed = ["model.custom_features=own_net:EMPTY", f"model.init={first.dir}"]
    said = train(*changed, name="second", length="train.steps=1").result.stderr
    assert 'was trained with model.custom_features: ["own_net:OCCUPIED"]' in said


def test_a_users_head_is_trained_and_resumed(train, own_code, tmp_path):
    settings = ["model.custom_head=own_net:Head", "optim.schedule=constant"]
    train(*settings, length="train.steps=4")
    resumed, unbroken = train(*settings), train(*settings, name="unbroken")
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert "custom_head.weight" in resumed.weights
    assert "No layout holds a custom head" in resumed.result.stdout
    refused = stoker_command("nnue", "export", resumed.dir, "-o", tmp_path / "net")
    assert "has a model.custom_head" in refused.stderr


def test_a_users_head_may_read_the_scores(train, own_code):
    run = train("model.custom_head=own_net:Scored", "loss.wdl=0")
    assert run.last("val_loss") < run.last("material_val_loss") / 5


def test_a_users_heads_buffers_are_averaged_with_its_weights(train, own_code):
    settings = ["model.custom_head=own_net:Normed", "optim.schedule=constant"]
    plain = [train(*settings, name="plain", length=f"train.steps={n}").weights for n in (2, 3, 4)]
    for steps in (3, 4):
        found = train(*settings, "train.average_from=2", length=f"train.steps={steps}").weights
    assert found.pop("custom_head.norm.num_batches_tracked") == 4
    torch.testing.assert_close(found, {name: sum(w[name] for w in plain) / 3 for name in found})


@pytest.mark.slow
def test_averaged_buffers_resume_on_another_number_of_ranks(own_code, games, tmp_path):
    (config := tmp_path / "normed.yaml").write_text(
        "defaults: [nnue-demo]\nmodel: {hidden: 8, custom_head: own_net:Normed}"
    )
    command = [config, f"data.train={games}", "data.batch_size=512", f"run.dir={tmp_path / 'run'}"]
    command += ["train.average_from=1", "run.device=cpu", "run.threads=1"]
    stoker_train(*command, "train.steps=2", world_size=2).check()
    stoker_train(*command, "train.steps=3").check()
    assert (
        load_file(tmp_path / "run/model.safetensors")["custom_head.norm.num_batches_tracked"] == 3
    )


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ([], None),
        (["model.layer_clips=[null, 1, 9]"], r"above 3\.88 .*layer_clips allows 9 in layers\.2"),
        (["model.layer_clips=[9, 1, 1]"], None),  # the layout's own limit is applied
        (["export.layout=bullet", "model.layer_clips=[1, 40, 1]"], r"above 32 .*40 in layers\.1"),
        (["export.layout=bullet", "model.clip=4"], r"above 3\.89 .*model\.clip allows 4 in input"),
    ],
)
def test_a_clip_that_may_overflow_is_warned_of_at_the_start(settings, warning):
    found = find_unsafe_clip(load_recipe("nnue-threats", *settings).config)
    assert re.search(warning, found) if warning else found is None


def test_a_users_head_drops_out_only_in_training(train, tmp_path):
    (tmp_path / "dropping.py").write_text(
        "from torch import nn\n"
        "class Head(nn.Linear):\n"
        "    def __init__(self, inputs):\n"
        "        super().__init__(inputs, 1)\n"
        "    def forward(self, values, batch):\n"
        "        return 0 * super().forward(values) + 30 * self.training\n"
    )
    config = tmp_path / "dropping.yaml"
    config.write_text("defaults: [nnue-demo]\nmodel: {hidden: 8, custom_head: dropping:Head}")
    settings = ["data.batch_size=512", "train.validate_every=1", "run.log_every=1"]
    run = train(*settings, config=config, length="train.steps=3")
    assert max(run.logged("val_loss").values()) < 0.2 < min(run.logged("loss").values())
    assert "+12000" not in run.result.stdout


BULLET = Architecture(16, mirror=True, king_buckets=MIRRORED_TABLE, output_buckets=2, layers=(4,))
AS_BULLET = [
    "model.mirror=true",
    f"model.king_buckets={list(MIRRORED_TABLE)}",
    "model.output_buckets=2",
    "model.layers=[4]",
    FROZEN,
]


def test_bullets_checkpoint_starts_a_run(train, tmp_path):
    weights = random_weights(BULLET)
    weights["factoriser"] = weights["input.weight"][:768] / 2
    ids = ["l0w", "l0b", "l1w", "l1b", "l2w", "l2b", "l0f"]
    records = [
        f"{key}\n".encode()
        + struct.pack("<Q", each.size)
        + (each.T if "lay" in name else each).tobytes()
        for key, (name, each) in zip(ids, weights.items(), strict=True)
    ]
    (path := tmp_path / "weights.bin").write_bytes(b"".join(reversed(records)))
    found = train(*AS_BULLET, f"model.init={path}").weights
    np.testing.assert_equal({name: each.numpy() for name, each in found.items()}, weights)
    assert "for l0w, expected 12,288 values, found 49,152" in train.error(
        f"model.init={path}", name="a"
    )
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut or damaged" in train.error(*AS_BULLET, f"model.init={path}", name="b")


def test_a_real_checkpoint_of_bullet_is_read(train, real_data):
    path = real_data / "chess/bullet_weights.bin"
    run = train(f"model.init={path}", "model.hidden=32", "optim.schedule=constant", FROZEN)
    stored = np.frombuffer(path.read_bytes(), "<f4", 768 * 32, offset=12)
    found = load_file(run.dir / "model.safetensors")["input.weight"]
    np.testing.assert_allclose(found.flatten(), stored.clip(-1.98, 1.98), atol=1e-20)


@pytest.mark.parametrize("layout", ["float", "float-transposed"])
def test_bullets_raw_floats_start_a_run_once_their_order_is_stated(train, tmp_path, layout):
    weights = random_weights(BULLET)
    arrays = [w.T if "lay" in name and layout == "float" else w for name, w in weights.items()]
    (path := tmp_path / "raw.bin").write_bytes(b"".join(each.tobytes() for each in arrays))
    assert "as bullet's raw.bin does" in train.error(*AS_BULLET, f"model.init={path}", name="a")
    found = train(*AS_BULLET, f"model.init={path}", f"model.init_layout={layout}").weights
    np.testing.assert_equal({name: found[name].numpy() for name in weights}, weights)


def test_the_manuals_configs_and_code_work(train, games, tmp_path, own_code):
    docs = Path(__file__).parents[3] / "docs"
    for page in ("features", "layouts", "bullet"):
        text = (docs / f"nnue-{page}.md").read_text()
        for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", text, re.DOTALL):
            Path(name.replace("my_net", "own_net")).write_text(content)
    short = [f"data.train={games}", "data.batch_size=64", "model.hidden=8"]
    train(*short, config="modern.yaml", length="train.steps=1")
    train("model.custom_features=own_net:OPEN_FILES", "model.custom_head=own_net:Head", name="own")
    assert load_recipe("nnue-threats", "export.layout=my-engine.yaml").config.layout.shift == 9
    for config in ["multilayer.yaml", *docs.parent.glob("examples/engines/*[!t].yaml")]:
        config = load_recipe(config).config
        assert config.layout.saved["layers.0.weight"].type == "i8"
        assert find_unsafe_clip(config) is None
