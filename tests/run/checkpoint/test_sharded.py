"""DTensors in checkpoints, on real gloo processes. The oracle is torch's own `full_tensor`."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import stoker
from stoker.dtensors import is_dtensor
from stoker.errors import CheckpointError, SetupError, StokerError
from tests.run.distributed.sharded import Transformer, needs_fsdp, shard, train, whole
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened

pytestmark = [needs_fork, needs_fsdp]


def build(run, layout, kind=torch.optim.AdamW):
    model = Transformer(20).double()
    if layout != "replicas":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard

        shape, names = ((2, 2), ("a", "b")) if layout == "hybrid" else ((run.world_size,), None)
        by_columns = (
            (lambda p: Shard(p.ndim - 1) if p.ndim > 1 else None) if layout == "columns" else None
        )
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        shard(model, mesh=mesh, shard_placement_fn=by_columns)
    model = run.wrap(network := model)
    average = {name: p.detach().clone() for name, p in network.named_parameters()}
    return network, model, kind(model.parameters(), lr=0.01), average


def gathered(network, optimizer, average):
    moments = optimizer.state_dict()["state"]
    state = {f"{index} {key}": each for index in moments for key, each in moments[index].items()}
    state |= network.state_dict() | {f"average {name}": each for name, each in average.items()}
    return {name: each.clone() for name, each in whole(state).items()}


def carry_on(folder, *layouts, kind=torch.optim.AdamW):
    """For each layout: check what a resume finds against what the last start left, and step."""
    for layout in layouts:
        with opened(folder / "run") as run:
            network, model, optimizer, average = build(run, layout, kind)
            run.track(optimizer=optimizer, model=model, average=average)
            found = gathered(network, optimizer, average)
            if run.step:
                assert_close(found, load_file(folder / f"{run.step}.safetensors"), rtol=0, atol=0)

            def after(_, network=network, average=average):
                for name, parameter in network.state_dict().items():
                    if name in average:
                        average[name].lerp_(parameter, 0.5)

            train(run, model, optimizer, run.step + 1, after=after)
            left = gathered(network, optimizer, average)
            if run.rank == 0:
                save_file(left, folder / f"{run.step}.safetensors")
                check_weights(max((run.dir / "checkpoints").iterdir()), left)


def check_weights(checkpoint, expected):
    """What reads weights finds each tensor whole, or any part of it."""
    builder = stoker.VarBuilder.open(checkpoint)
    assert not [name for name in builder.names() if "[" in name]
    for name in ("blocks.0.qkv.weight", "blocks.1.gate.weight", "blocks.1.gate.bias"):
        assert torch.equal(builder.get(f"model/{name}"), expected[name])
        for dim in range(expected[name].ndim):
            part = builder.get(f"model/{name}", shard=(dim, 1, 3))
            assert torch.equal(part, expected[name].tensor_split(3, dim)[1])


def elements_by_file(checkpoint):
    files = sorted(checkpoint.glob("*.safetensors"))
    return [sum(each.numel() for each in load_file(path).values()) for path in files]


def test_a_state_passes_between_world_sizes_and_layouts_bit_for_bit(tmp_path):
    newest = lambda: max((tmp_path / "run/checkpoints").iterdir())  # noqa: E731
    carry_on(tmp_path, "replicas")
    (total,) = elements_by_file(newest())
    run_ranks(carry_on, tmp_path, "rows", "replicas", "columns", "rows", world_size=2).check()
    assert sum(sizes := elements_by_file(newest())) == total
    assert max(sizes) < 0.6 * total
    run_ranks(carry_on, tmp_path, "rows", world_size=3).check()
    run_ranks(carry_on, tmp_path, "hybrid", world_size=4).check()
    assert (len(sizes := elements_by_file(newest())), sum(sizes)) == (2, total)
    carry_on(tmp_path, "replicas")
    assert newest().name == "step-00000008"


class RowSums(torch.optim.SGD):
    """Keeps state that has another shape than its parameter."""

    def step(self):
        for weight in (p for p in self.param_groups[0]["params"] if p.ndim == 2):
            self.state[weight]["rows"] = weight.grad.sum(1) + self.state[weight].get("rows", 0)
        super().step()


def with_row_statistics(folder):
    carry_on(folder, "rows", "rows", "replicas", kind=RowSums)


def with_a_best_copy(folder):
    for start in range(2):
        with opened(folder) as run:
            network, model, optimizer, _ = build(run, "rows")
            run.track(model=model, optimizer=optimizer, best=(best := {}))
            train(run, model, optimizer, 1)
            if not start:
                best.update({name: each.clone() for name, each in network.state_dict().items()})
                run.save()
            assert all(map(is_dtensor, best.values()))
            assert_close(whole(best), whole(network.state_dict()), rtol=0, atol=0)


def with_what_cannot_be_saved(folder):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    with opened(folder) as run:
        network, model, _, _ = build(run, "rows")
        mesh, own = network.head.weight.device_mesh, torch.full([2], float(run.rank))
        with pytest.raises(CheckpointError, match=r"sum: can't save a DTensor .*Partial"):
            run.track(sum=DTensor.from_local(own, mesh, [Partial()]))
        run.track(model=model, held=(held := [DTensor.from_local(own, mesh, [Replicate()])]))
        with pytest.raises(StokerError, match="rank 1 should hold the same values of held/0"):
            run.save()
        held[:] = [DTensor.from_local(own, mesh, [Shard(0)])] * run.rank
        with pytest.raises(CheckpointError, match="held/0: the ranks' shards don't add up"):
            run.save()
        held.clear()
        network.head.weight.detach().to_local()[0] = math.nan if run.rank else 0
        with pytest.raises(StokerError, match=r"model\.embedding\.weight is not finite"):
            run.save()
    assert not list(folder.glob("checkpoints/*"))


def without_a_shared_disk(folder):
    import os

    exists = os.path.exists
    if os.environ["RANK"] == "1":
        os.path.exists = lambda path: not str(path).endswith(".partial") and exists(path)
    carry_on(folder, "replicas", "replicas")
    with (
        pytest.raises(SetupError, match="rank 1 can't see"),
        opened(folder / "other", checkpoint_every=None) as run,
    ):
        _, model, optimizer, _ = build(run, "rows")
        run.track(model=model, optimizer=optimizer)
        train(run, model, optimizer, 5)
    assert run.step == 1


def each_in_turn(folder):
    for case in (
        with_row_statistics,
        with_a_best_copy,
        with_what_cannot_be_saved,
        without_a_shared_disk,
    ):
        (folder / case.__name__).mkdir(exist_ok=True)
        case(folder / case.__name__)


def test_other_sharded_states_are_restored_or_refused(tmp_path):
    run_ranks(each_in_turn, tmp_path, world_size=2).check()
