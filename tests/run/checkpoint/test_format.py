"""The frozen checkpoint of format 2 that has every optional key but `dtypes`, on two ranks."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import stoker
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened

FIXTURE = Path(__file__).with_name("fixtures") / "version-2-sharded"
ROWS = torch.arange(300.0).view(3, 100)


class Stream:
    """A loader of the user's own, whose place differs between the ranks."""

    def __init__(self, place):
        self.place = place

    def __iter__(self):
        while True:
            self.place += 1
            yield self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def script(run, steps):
    """Made the fixture, with one step and MIN_SHARED_BYTES = 100. All is set in that step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    sharded = distribute_tensor(torch.zeros(3, 100), init_device_mesh("cpu", (2,)), [Shard(0)])
    model, of_rank_0 = nn.Linear(2, 1), []
    optimizer = torch.optim.SGD([model.weight], lr=0.5)
    own = {"gone": 0, "total": torch.zeros(()), "first": (first := torch.zeros(1))}
    total, side = own["total"], run.shard(range(6))
    run.track(model=model, optimizer=optimizer, own=own, sharded=sharded)
    if run.rank == 0:
        run.track(of_rank_0=of_rank_0)
    seen = []
    for step in run.steps(Stream(10 * run.rank), steps=steps):
        seen += step
        if step.number == 1:
            sharded.to_local().copy_(ROWS.chunk(2)[run.rank])
            optimizer.state[model.weight]["momentum_buffer"] = torch.tensor([[3.0, 4.0]])
            optimizer.param_groups[0]["params"] = [model.bias]
            model.weight.requires_grad_(False).grad = torch.zeros(1, 2)
            del own["gone"]
            own["second"], own["made"] = own.pop("first").add_(5), nn.Parameter(torch.ones(1))
            of_rank_0.append("kept")
            side.set_epoch(1 + run.rank)
            run.save("named")
            total += 7 + run.rank
    if steps == 1:
        run.save()
    return locals()


def resume(folder):
    for wanted, total in ((None, 7), ("named", 0)):
        with opened(folder, resume_from=wanted) as run:
            found = script(run, 2)
        model, optimizer, own = found["model"], found["optimizer"], found["own"]
        assert found["seen"] == [10 * run.rank + 2]
        assert torch.equal(found["sharded"].to_local(), ROWS.chunk(2)[run.rank])
        assert optimizer.param_groups[0]["params"][0] is model.bias
        assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[3, 4]]
        assert (model.weight.requires_grad, model.weight.grad.tolist()) == (False, [[0, 0]])
        assert list(own) == ["total", "second", "made"]
        assert own["total"] is found["total"] and own["total"] == (total and total + run.rank)
        assert own["second"] is found["first"] and own["second"] == 5
        assert isinstance(own["made"], nn.Parameter)
        assert (found["of_rank_0"], found["side"].epoch) == (["kept"][run.rank :], 1 + run.rank)


@needs_fork
def test_it_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "checkpoints")
    output = run_ranks(resume, tmp_path, world_size=2).check().outputs[0]
    assert "step-00000001 was saved inside a step" in output


def test_its_weights_open():
    (newest,) = FIXTURE.glob("step-*")
    builder = stoker.VarBuilder.open(newest)
    assert torch.equal(builder.get("sharded"), ROWS)
    copies = [load_file(path).get("own/total") for path in newest.glob("*.safetensors")]
    assert (builder.get("own/total"), sorted(filter(torch.is_tensor, copies))) == (7, [0, 7])


def test_it_has_every_optional_key():
    def keys_with_values(tree):
        if isinstance(tree, dict):
            yield from (key for key, value in tree.items() if value or value is False)
        for item in tree.values() if isinstance(tree, dict) else tree if type(tree) is list else ():
            yield from keys_with_values(item)

    states = [json.loads(path.read_text()) for path in FIXTURE.glob("*/state.json")]
    assert set(keys_with_values(states)) >= {
        *("saves_after_loop", "within_step", "loaders", "loaders_of_other_ranks", "requires_grad"),
        *("frozen_with_gradient", "groups", "removed", "other_ranks", "any_world_size"),
        *("only_rank_0", "history", "moved", "kept", "deleted", "parameters", "placements"),
    }
