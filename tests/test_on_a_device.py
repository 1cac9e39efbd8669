"""The meta device stands in for a GPU: nothing may be left on the host, or waited for."""

from contextlib import nullcontext

import pytest
import torch
from click.testing import CliRunner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stoker
from stoker.cli import main
from stoker.esm import Esm2
from stoker.nnue import Network, SparseLinear
from tests.esm.tiny import random_proteins, save_tiny_model, write_labelled_table
from tests.native.kernels import never_waiting
from tests.nnue.random_batches import KING_TABLE, random_batch

META, aten = torch.device("meta"), torch.ops.aten
BIG_NETWORK = {"mirror": True, "king_buckets": KING_TABLE, "output_buckets": 8, "layers": [8]}
STEPS, LOG_EVERY = 7, 3


class Card(TorchDispatchMode):
    """Refuses a mix of devices, as CUDA does. It counts reads by the host, and makes them up."""

    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if any(tensor.is_meta for tensor in tensors):
            if operation is aten._local_scalar_dense.default:
                self.waits += 1
                return torch.ones((), dtype=args[0].dtype).item()
            if operation is aten._to_copy.default and kwargs.get("device", META) != META:
                self.waits += 1
                return torch.rand(args[0].shape).to(kwargs.get("dtype", args[0].dtype))
            on_host = [list(each.shape) for each in tensors if each.ndim and not each.is_meta]
            assert not on_host or operation is aten.copy_.default, f"{operation} took {on_host}"
        return operation(*args, **kwargs)


@pytest.fixture
def card():
    with Card() as card:
        yield card


def test_the_stand_in_notices_both_faults(card):
    with pytest.raises(AssertionError, match=r"took \[\[2\]\]"):
        torch.ones(3, device=META)[torch.tensor([0, 1])]
    float(torch.ones(3, device=META).sum() + torch.ones(3, device=META).cpu()[0])
    assert card.waits == 2


@pytest.mark.parametrize("settings", [{}, BIG_NETWORK | {"pairwise": True}])
def test_a_network_and_the_optimizer(card, settings):
    network = Network(16, **settings, weights=stoker.VarBuilder.fresh(device=META))
    optimizer, batch = stoker.AdamW8bit(network.parameters()), random_batch(5).to(META)
    network.loss(batch).backward()
    optimizer.step()
    network.clip_weights()
    assert network(batch).is_meta
    assert optimizer.state[network.input.weight]["m_codes"].is_meta
    assert card.waits == 0


def test_modules_follow_the_default_device(card):
    with META:
        modules = Network(16, **BIG_NETWORK), SparseLinear(3, 4)
    assert all(tensor.is_meta for module in modules for tensor in module.parameters())


@pytest.mark.parametrize("how", ["builder", "load_weights"])
def test_weights_reach_a_device_in_small_pieces(tmp_path, monkeypatch, how):
    path, on_host = tmp_path / "model.safetensors", []
    stoker.save_weights(torch.nn.Linear(256, 256, bias=False), path)
    monkeypatch.setattr("stoker.weights.files.safetensors.WINDOW_BYTES", 4096)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            tensors = filter(torch.is_tensor, tree_leaves((args, result)))
            on_host.extend(tensor.nbytes for tensor in tensors if tensor.is_cpu)
            return result

    layer = torch.nn.Linear(256, 256, bias=False, device=META)
    with Watch():
        if how == "builder":
            stoker.VarBuilder.open(path, device=META, dtype=torch.bfloat16).get("weight")
        else:
            stoker.load_weights(layer, path, device=META)
    assert max(on_host) == 4096


def test_esm(tmp_path):
    folder, sequences = save_tiny_model(tmp_path), random_proteins([5, 5, 1100])
    with Card() as card:
        model = Esm2.load(folder, device=META)
        assert all(tensor.is_meta for tensor in model.state_dict().values())
        assert model.embed(sequences).is_meta
        model.logits(model(model.pack(sequences))).sum().backward()
    assert card.waits == 0


@pytest.fixture(params=["nnue", "esm", "esm head"])
def recipe(request, tmp_path):
    """The arguments of `stoker train`, for a run that validates and logs at the same steps."""
    common = [f"run.dir={tmp_path / 'run'}", f"run.log_every={LOG_EVERY}", "optim.name=adamw8bit"]
    common += [f"train.steps={STEPS + 1}", f"train.validate_every={2 * LOG_EVERY}"]
    if request.param == "nnue":
        return ["nnue-demo", "model.hidden=16", "data.batch_size=64", *common]
    (tmp_path / "model").mkdir()
    (tmp_path / "esm.yaml").write_text("recipe: esm")
    return [
        str(tmp_path / "esm.yaml"),
        f"model.name={save_tiny_model(tmp_path / 'model')}",
        f"model.tune={'head' if 'head' in request.param else 'all'}",
        f"data.train={write_labelled_table(tmp_path / 'table.csv', 60)}",
        "data.batch_size=4",
        *common,
    ]


class Enough(BaseException):
    """Ends a run before it saves, since there are no values to save."""


def test_a_recipe_waits_only_to_log(recipe, monkeypatch):
    card, waits_by_step, step = Card(), [], stoker.AdamW8bit.step

    def counting_step(optimizer):
        waits_by_step.append(card.waits)
        card.waits = 0
        if len(waits_by_step) == STEPS:
            raise Enough
        step(optimizer)

    monkeypatch.setattr(stoker.AdamW8bit, "step", counting_step)
    monkeypatch.setattr("stoker.run.run.take_device", lambda *_: META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    monkeypatch.setattr("stoker.esm.model.predictor.Predictor.save", lambda *_: None)
    monkeypatch.setattr(stoker.Run, "save", lambda _: None)  # after a fine-tune's probe
    with card, pytest.raises(Enough):
        main(["train", *recipe], standalone_mode=False)
    assert [number for number in range(1, STEPS) if waits_by_step[number]] == [3, 6]


@pytest.mark.gpu
def test_a_recipe_runs_on_a_card(recipe, tmp_path):
    result = CliRunner().invoke(main, ["train", *recipe, "run.device=cuda"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "AdamW8bit on cuda:" in (tmp_path / "run" / "log.txt").read_text()


@pytest.mark.gpu
def test_esm_on_a_card_follows_the_cpu_without_waiting(tmp_path):
    folder, sequences = save_tiny_model(tmp_path), random_proteins([5, 5, 1100])
    model = Esm2.load(folder, device="cuda")
    with never_waiting():
        found = model.embed(sequences)
    torch.testing.assert_close(found.cpu(), Esm2.load(folder).embed(sequences), rtol=0, atol=1e-3)
