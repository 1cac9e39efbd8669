"""Small runs on made-up gradients, and the ways to compare them."""

import pytest
import torch

from stoker.optim import adamw

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Whole blocks, a short last block, the smallest 8-bit size and one less, a scalar, and nothing.
SHAPES = [(64, 128), (5001,), (4096,), (4095,), (3, 7), (), (0, 5)]


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) * 0.1 for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_gradients(optimizer, step):
    """The same for any optimizer at a step: a steady direction, noise, and uneven sizes."""
    steady, fresh = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2 + step)
    for parameter in parameters_of(optimizer):
        direction, log_size = torch.randn(2, *parameter.shape, generator=steady)
        noise = torch.randn(parameter.shape, generator=fresh)
        parameter.grad = ((0.5 * direction + noise) * (0.5 * log_size).exp()).to(parameter)


def train(optimizer, steps, path=None):
    """Take `steps` (a count or a range), on `path` if given, or else on the default one."""
    with pytest.MonkeyPatch.context() as patch:
        if path:
            patch.setattr(adamw, "_path_for", lambda device: path)
        for step in range(steps) if isinstance(steps, int) else steps:
            set_gradients(optimizer, step)
            optimizer.step()
    return optimizer


def flat(tensors):
    return torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])


def drift(optimizer, reference, start):
    """The distance from the reference's weights, over the distance that those travelled."""
    ours, theirs = flat(parameters_of(optimizer)), flat(parameters_of(reference))
    return ((ours - theirs).norm() / (theirs - flat(start)).norm()).item()


def snapshot(optimizer):
    """A copy of each parameter's weights and state."""
    return [
        {
            key: torch.as_tensor(value).detach().cpu().clone()
            for key, value in {"weights": each, **optimizer.state.get(each, {})}.items()
        }
        for each in parameters_of(optimizer)
    ]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=False)


def assert_agree(found, expected):
    """Two snapshots, a step after the same state, differ only by an occasional rounding."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            if value.dtype == torch.float32:
                torch.testing.assert_close(value, theirs[key], rtol=1e-5, atol=2e-7, equal_nan=True)
                continue
            places = [
                each.view(torch.int16) if each.is_floating_point() else each
                for each in (value, theirs[key])
            ]
            apart = (places[0].long() - places[1].long()).abs()[
                ~(value.isnan() & theirs[key].isnan())
            ]
            assert (apart <= 1).all(), key
            assert apart.sum() <= value.numel() // 500, key
