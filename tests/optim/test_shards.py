"""AdamW8bit on DTensors. The oracles are the same optimizer on whole tensors, and torch's DCP."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from stoker import AdamW8bit
from stoker.errors import CheckpointError
from tests.run.distributed.sharded import whole
from tests.run.processes import needs_fork, run_ranks

FIXTURES = Path(__file__).parent / "fixtures"
# On 2 and 3 ranks, the first two are cut between blocks, and the third is too small for 8 bits.
# The others are cut inside blocks, and one leaves a rank nothing.
SHAPES = [(18, 256), (1536, 8), (7, 5), (43, 100), (4099,), (2, 7, 300)]
ALIGNED = 3


def drawn(seed, dtype=torch.float32):
    """Rows differ in size, so that the two parts of a shared block get different scales."""
    generator = torch.Generator().manual_seed(seed)
    sizes = [torch.rand(shape[0], *[1] * (len(shape) - 1), generator=generator) for shape in SHAPES]
    values = [torch.randn(shape, generator=generator) for shape in SHAPES]
    return [(size * value).to(dtype) for size, value in zip(sizes, values, strict=True)]


def placed(*placements, mesh=None):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", mesh or (dist.get_world_size(),))
    return lambda tensor: distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def stepped(place=torch.clone, steps=3, dtype=torch.float32, **options):
    optimizer = AdamW8bit([nn.Parameter(place(each)) for each in drawn(0, dtype)], **options)
    for step in range(1, steps + 1):
        take_step(optimizer, step, place)
    return optimizer


def take_step(optimizer, seed, place):
    parameters = optimizer.param_groups[0]["params"]
    for parameter, gradient in zip(parameters, drawn(seed, parameters[0].dtype), strict=True):
        parameter.grad = place(gradient)
    optimizer.step()


def weights(optimizer):
    return list(whole(dict(enumerate(optimizer.param_groups[0]["params"]))).values())


def gathered(saved):
    return saved | {"state": {key: whole(state) for key, state in saved["state"].items()}}


def moments(optimizer):
    return gathered(optimizer.float32_state_dict())["state"]


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def assert_within_one_code(found, expected, cuts):
    """Only blocks that ranks shared may differ. Codes are evenly spaced in sqrt(|m|) and v^1/4."""
    assert_same([found[n] for n in range(ALIGNED)], [expected[n] for n in range(ALIGNED)])
    for index in range(ALIGNED, len(SHAPES)):
        for key, power, codes in ("exp_avg", 0.5, 127), ("exp_avg_sq", 0.25, 255):
            pair = found[index][key].flatten(), expected[index][key].flatten()
            new, old = ((each.sign() * each.abs() ** power).split(256) for each in pair)
            errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(new, old, strict=True)]
            assert max(errors) <= 1 / codes
            assert sum(error > 0 for error in errors) <= cuts


def steps_as_on_whole_tensors(rows):
    for dtype in torch.float32, torch.bfloat16:
        found, expected = weights(stepped(rows, dtype=dtype)), weights(stepped(dtype=dtype))
        assert_same(found[:ALIGNED], expected[:ALIGNED])
        for one, other in zip(found, expected, strict=True):
            assert len(((one != other).flatten().nonzero() // 256).unique()) <= 2
            assert_close(one, other, rtol=0.01, atol=2e-4)
    assert stepped(rows).state_dict()["state"][3]["m_codes"].dtype == torch.int8


def continues_exactly(rows):
    first, second = stepped(rows), stepped(rows)
    for saved in first.state_dict(), gathered(first.state_dict()):
        second.state.clear()
        second.load_state_dict(saved)
        assert_same(gathered(second.state_dict())["state"], gathered(first.state_dict())["state"])
    for optimizer in first, second:
        take_step(optimizer, 9, rows)
    assert_same(weights(second), weights(first))


def changes_form(rows, columns):
    """Splitting a block loses nothing. Shards that aren't rows keep float32 state."""
    plain = stepped()
    for place in rows, columns:
        sharded = stepped(place, steps=0)
        sharded.load_state_dict(plain.state_dict())
        assert_same(moments(sharded), moments(plain))
    assert_same(weights(stepped(columns))[0], weights(stepped(state_bits=32))[0])

    sharded = stepped(rows)
    plain.load_state_dict(gathered(sharded.state_dict()))
    assert_within_one_code(moments(plain), moments(sharded), cuts=2)
    versions = [each.state_dict()["param_groups"][0]["state_version"] for each in (plain, sharded)]
    assert versions == [1, 2]
    with pytest.raises(CheckpointError, match="whole or sharded as the parameter is"):
        plain.load_state_dict(sharded.state_dict())

    exact = torch.optim.AdamW(sharded.param_groups[0]["params"])
    exact.load_state_dict(sharded.float32_state_dict())
    sharded.param_groups[0]["state_bits"] = 32
    exact.step()
    sharded.step()
    assert_close(moments(sharded), gathered(exact.state_dict())["state"])


def with_model(optimizer):
    return nn.ParameterList(optimizer.param_groups[0]["params"]), optimizer


def on_three_ranks(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.tensor import Replicate, Shard

    dist.init_process_group("gloo")
    rows = placed(Shard(0))
    steps_as_on_whole_tensors(rows)
    assert_same(weights(stepped(placed(Replicate()))), weights(stepped()))
    continues_exactly(rows)
    changes_form(rows, placed(Shard(-1)))
    dcp.save(
        get_optimizer_state_dict(*with_model(optimizer := stepped(rows))),
        checkpoint_id=folder / "dcp",
    )
    torch.save(moments(optimizer), folder / f"moments-{dist.get_rank()}.pt")


def on_two_ranks(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.tensor import Shard

    dist.init_process_group("gloo")
    optimizer = stepped(placed(Shard(0)), steps=1)
    saved = state_dict.get_optimizer_state_dict(*with_model(optimizer))
    dcp.load(saved, checkpoint_id=folder / "dcp")
    state_dict.set_optimizer_state_dict(*with_model(optimizer), saved)
    assert {state["step"] for state in optimizer.state.values()} == {3}
    assert_within_one_code(moments(optimizer), torch.load(folder / "moments-0.pt"), cuts=2)


@needs_fork
def test_shards_step_as_whole_tensors_do_and_their_state_moves_to_other_ranks(tmp_path):
    run_ranks(on_three_ranks, tmp_path, world_size=3).check()
    run_ranks(on_two_ranks, tmp_path, world_size=2).check()


def test_the_frozen_state_of_three_ranks_opens_on_one():
    """The oracle is the formula in docs/optimizer.md."""
    state = load_file(FIXTURES / "rows-v2.safetensors")
    optimizer = AdamW8bit([torch.zeros(43, 100)], state_bits=32)
    groups = [optimizer.state_dict()["param_groups"][0] | {"state_version": 2}]
    optimizer.load_state_dict({"state": {0: state | {"step": 3}}, "param_groups": groups})
    blocks = torch.arange(4300).view(43, 100) // 256
    m, r = (state[f"{key}_row_scales"].gather(1, blocks - blocks[:, :1]) for key in "mr")
    m *= state["m_codes"].sign() * (state["m_codes"] / 127) ** 2
    r *= (state["r_codes"] / 255) ** 2
    (found,) = optimizer.state.values()
    assert m.abs().max() > 0.1
    assert_close([found["exp_avg"], found["exp_avg_sq"]], [m, r**2], rtol=1e-6, atol=0)
