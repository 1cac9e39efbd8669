"""Loading into and saving from models under `fully_shard`. The oracle is the unsharded model."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from stoker.dtensors import local
from stoker.errors import SetupError, WeightsError
from stoker.weights import VarBuilder, empty_weights, load_weights, save_weights
from stoker.weights.files.safetensors import SafetensorsFile
from tests.run.distributed.sharded import Transformer, sequences, shard, whole
from tests.run.processes import needs_fork, run_ranks

pytestmark = needs_fork


def made(seed=0):
    torch.manual_seed(seed)
    model = Transformer()
    model.register_buffer("count", torch.tensor(seed))
    return model


def empty(**options):
    with empty_weights():
        model = made(1)
    return shard(model, **options)


def assert_same(model, expected):
    assert_close(whole(model.state_dict()), expected.state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embedding.weight
    with torch.no_grad():
        assert torch.equal(model(sequences()[0]), expected(sequences()[0]))


def loads_from_each_format(folder):
    for source in folder / "plain", folder / "plain.pt", made().state_dict():
        load_weights(model := empty(), source)
        assert_same(model, made())
    # The model has run, and FSDP holds gathered copies of its outermost parameters.
    load_weights(model, made(2).state_dict())
    assert_same(model, made(2))
    with pytest.raises(WeightsError, match="can't change now"):
        load_weights(model, folder / "plain", dtype=torch.float64)
    load_weights(model := empty(), folder / "plain", dtype=torch.float64)
    assert_same(model, made().double())


def reads_only_its_shard(folder):
    read, window = [], SafetensorsFile._window
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SafetensorsFile, "_window", lambda *a: read.append(a[2]) or window(*a))
        load_weights(model := empty(), folder / "plain")
    cut = [local(each) for each in model.parameters() if local(each).shape != each.shape]
    assert sum(read) == sum(each.nbytes for each in cut)  # the others are mapped


def initialises_and_dequantises(folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    with empty_weights():
        model = nn.Sequential(nn.Linear(6, 7, bias=False), nn.Linear(7, 5), nn.Linear(5, 2))
    fully_shard(model[0], shard_placement_fn=lambda _: Shard(1))
    fully_shard(model[1])
    fully_shard(model)
    torch.manual_seed(5)
    load_weights(
        model,
        VarBuilder.open(folder / "int8.safetensors").otherwise(VarBuilder.zeros()),
        ignore="1",
    )
    torch.manual_seed(5)
    head = torch.empty(5, 7)
    nn.init.kaiming_uniform_(head, a=5**0.5)
    found = whole(model.state_dict())
    assert torch.equal(
        found["0.weight"], torch.arange(42.0).view(7, 6) * torch.arange(7.0)[:, None]
    )
    assert torch.equal(found["1.weight"], head)
    assert not found["2.weight"].any()


def saves_the_same_bytes(folder):
    model = shard(made())
    for name, limit in ("plain", None), ("split", 2000):
        path = save_weights(model, folder / "from shards" / name, max_shard_bytes=limit)
        found = {each.name: each.read_bytes() for each in path.parent.iterdir()}
        assert found == {each.name: each.read_bytes() for each in (folder / name).iterdir()}
    with pytest.raises(WeightsError if dist.get_rank() else SetupError, match="Could not write"):
        save_weights(model, folder / "plain.pt" / "inside a file")
    dist.destroy_process_group()
    with pytest.raises(WeightsError, match="inside the `with"):
        save_weights(model, folder / "late")


def saves_types_that_gloo_lacks(folder):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    mesh, values = init_device_mesh("cpu", (3,)), torch.arange(-9, 3).view(4, 3)
    kinds = torch.int16, torch.uint16, torch.float8_e4m3fn, torch.complex64, torch.bool
    expected = {str(kind): values.to(kind) for kind in kinds}
    start = 2 * dist.get_rank()  # the last rank has no row
    tensors = {
        name: DTensor.from_local(
            each[start : start + 2], mesh, [Shard(0)], shape=each.shape, stride=each.stride()
        )
        for name, each in expected.items()
    }
    found = save_weights(tensors, folder / "types").read_bytes()
    assert found == save_weights(expected, folder / f"types-{start}").read_bytes()


def refuses_what_it_would_get_wrong(folder):
    from torch.distributed.tensor import DeviceMesh

    with pytest.raises(WeightsError, match=r"is a DTensor.*load_state_dict"):
        load_weights(empty(), shard(made()).state_dict())
    backwards = DeviceMesh("cpu", [2, 1, 0])
    with pytest.raises(WeightsError, match="not in rising order"):
        load_weights(empty(mesh=backwards), folder / "plain")
    with pytest.raises(WeightsError, match="not in rising order"):
        save_weights(shard(made(), mesh=backwards), folder / "backwards")


def all_cases(folder):
    dist.init_process_group("gloo")
    saves_types_that_gloo_lacks(folder)
    refuses_what_it_would_get_wrong(folder)
    loads_from_each_format(folder)
    reads_only_its_shard(folder)
    initialises_and_dequantises(folder)
    saves_the_same_bytes(folder)


def test_each_rank_loads_its_shard_and_all_save_what_one_process_would(tmp_path):
    save_weights(made(), tmp_path / "plain")
    index = save_weights(made(), tmp_path / "split", max_shard_bytes=2000)
    assert len(set(json.loads(index.read_text())["weight_map"].values())) > 2
    torch.save(made().state_dict(), tmp_path / "plain.pt")
    codes, scales = torch.arange(42, dtype=torch.int8).view(7, 6), torch.arange(7.0)[:, None]
    save_file({"0.weight": codes, "0.weight_scale": scales}, tmp_path / "int8.safetensors")
    run_ranks(all_cases, tmp_path, world_size=3).check()
