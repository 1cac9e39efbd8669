import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.nnue.export.nets import MIRRORED_TABLE, random_fens
from tests.nnue.train.runs import Trainer, stoker_command

BUCKETS = ["model.mirror=true", f"model.king_buckets={list(MIRRORED_TABLE)}"]
STILL = ["optim.lr=1e-12", "run.keep=1"]
# From `train("model.hidden=8", "model.output_buckets=2", length="train.steps=20")`.
VERSION_1 = Path(__file__).parent / "fixtures" / "version1"


@pytest.fixture(scope="module")
def earlier(games, tmp_path_factory):
    train = Trainer(games, tmp_path_factory.mktemp("earlier"))
    return train(*BUCKETS, "run.checkpoint_every=5")


def net_of(run):
    return (run.dir / "quantised.bin").read_bytes()


def exported(source, path, *options):
    result = stoker_command("nnue", "export", source, "-o", path, *options)
    assert result.exit_code == 0, result.output
    return path.read_bytes()


@pytest.mark.parametrize(
    "source", ["", "model.safetensors", "checkpoints/step-00000010", "quantised.bin"]
)
@pytest.mark.parametrize("factoriser", [True, False])
def test_a_run_starts_from_anything_that_another_left(train, earlier, source, factoriser):
    run = train(
        *BUCKETS, *STILL, f"model.init={earlier.dir / source}", f"model.factoriser={factoriser}"
    )
    assert net_of(run) == net_of(earlier)
    assert ("factoriser" in run.weights) == factoriser
    assert "Warning" not in run.result.stderr


def test_a_bare_net_takes_its_layout_and_constants_from_the_config(train, earlier, tmp_path):
    net = exported(earlier.dir, tmp_path / "net.nnue", "--qa=181", "--qb=32")
    (tmp_path / "net.nnue.json").unlink()
    constants = ["export.qa=181", "export.qb=32"]
    run = train(*BUCKETS, *STILL, *constants, f"model.init={tmp_path / 'net.nnue'}")
    assert net_of(run) == net != net_of(earlier)
    assert run.last("val_loss") == pytest.approx(earlier.last("val_loss"), rel=0.05)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("pawnocchio_32", ["model.hidden=32"]),
        ("schoenemann_1024_ob8", ["model.hidden=1024", "model.output_buckets=8"]),
        (
            "cwtch_4hm_512_ob8_sqrelu",
            ["model.hidden=512", "model.output_buckets=8", "model.activation=sqrelu", *BUCKETS],
        ),
    ],
)
def test_an_engines_net_comes_through_a_run_unchanged(train, real_data, name, settings):
    path = real_data / "chess" / f"{name}.bin"
    settings = [*settings, *STILL, "model.clip=null", f"model.init={path}"]
    run = train(*settings, length="train.steps=1")
    assert net_of(run)[:-64] == path.read_bytes()[: len(net_of(run)) - 64]
    assert 0 <= len(net_of(run)) - path.stat().st_size < 64


def test_a_resumed_run_has_no_more_need_of_its_start(train, earlier, tmp_path):
    start = shutil.copy(earlier.dir / "model.safetensors", tmp_path)
    train(*BUCKETS, f"model.init={start}")
    Path(start).unlink()
    assert train(*BUCKETS, f"model.init={start}", length="train.steps=12").last("step") == 12


@pytest.mark.parametrize("source", ["", "checkpoints/step-00000005", "quantised.bin"])
def test_weights_that_meant_something_else_bring_a_warning(train, earlier, source):
    changes = ["model.activation=crelu", "loss.scale=200", "model.clip=0.05"]
    said = train(*BUCKETS, *changes, f"model.init={earlier.dir / source}").result.stderr
    assert 'was trained with model.activation: "screlu", not "crelu".' in said
    assert "was trained with loss.scale: 400, not 200." in said
    assert "which training will clip to 0.05" in said


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "for input.weight, expected [768, 16], found [3072, 16]"),
        ("quantised.bin", "for input.weight, expected [768, 16], found [3072, 16]"),
        ("nowhere", "No such file"),
        ("checkpoints", "expected a run's folder, or a checkpoint in one"),
        ("log.txt", "no hidden size gives"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(train, earlier, source, words):
    message = train.error(f"model.init={earlier.dir / source}")
    assert str(earlier.dir / source) in message
    assert words in message


def test_export_takes_the_latest_weights_of_a_run_or_a_chosen_checkpoint(earlier, tmp_path):
    run, net = shutil.copytree(earlier.dir, tmp_path / "moved"), tmp_path / "net.bin"
    assert exported(run, net) == net_of(earlier)
    halfway = exported(run / "checkpoints" / "step-00000005", net)
    assert halfway != net_of(earlier)
    (run / "model.safetensors").unlink()
    assert exported(run, net) == net_of(earlier)
    shutil.rmtree(run / "checkpoints" / "step-00000010")
    assert exported(run, net) == halfway
    shutil.rmtree(run / "checkpoints")
    assert "no weights yet" in stoker_command("nnue", "export", run, "-o", net).stderr


def test_export_prefers_a_checkpoint_to_the_end_of_a_shorter_run(train, tmp_path):
    stale = (train().dir / "model.safetensors").read_bytes()
    longer = train(length="train.steps=15")
    (longer.dir / "model.safetensors").write_bytes(stale)
    assert exported(longer.dir, tmp_path / "net.bin") == net_of(longer)


@pytest.mark.parametrize("source", ["model.safetensors", "checkpoints/step-00000005"])
def test_float_weights_are_not_taken_for_a_net(earlier, source):
    result = stoker_command("nnue", "eval", earlier.dir / source, random_fens()[0])
    assert result.exit_code == 1
    assert "stoker nnue export RUN" in result.stderr


def test_a_damaged_checkpoint_is_not_exported(earlier, tmp_path):
    checkpoint = shutil.copytree(earlier.dir, tmp_path / "run") / "checkpoints" / "step-00000005"
    (checkpoint / "tensors.safetensors").write_bytes(b"cut")
    result = stoker_command("nnue", "export", checkpoint, "-o", tmp_path / "net.bin")
    assert "tensors.safetensors doesn't match its checksum" in result.stderr
    assert not (tmp_path / "net.bin").exists()


@pytest.mark.parametrize("source", ["", "checkpoints/step-00000020"])
def test_a_run_of_version_1_is_exported_as_it_was(tmp_path, source):
    net = exported(VERSION_1 / source, tmp_path / "net.bin")
    assert net == (VERSION_1 / "quantised.bin").read_bytes()
    assert len(set(stoker_command("nnue", "eval", VERSION_1, *random_fens()).stdout.split())) > 30


def test_a_run_of_version_1_resumes(train, games, tmp_path):
    config = shutil.copytree(VERSION_1, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("games.vf", str(games)))
    run = train("export.round_early=0", config=config, length="train.steps=25")
    assert "Resuming from step 20." in run.result.stderr
    assert list(run.logged("loss")) == list(range(1, 26))
    frozen = load_file(VERSION_1 / "model.safetensors")
    moved = max((run.weights[name] - weight).abs().max() for name, weight in frozen.items())
    assert 0 < moved < 0.005  # the five learning rates add up to 0.002
