"""The private or unstable APIs that stoker.optim uses. Each test fails if its API changes."""

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from benchmarks.optimizer import import_bitsandbytes


def test_torch_dispatch_tells_fake_tensors_from_real_ones():
    with FakeTensorMode():
        fake = torch.ones(1)
    assert type(fake).__torch_dispatch__ is not Tensor.__torch_dispatch__
    assert nn.Parameter.__torch_dispatch__ is Tensor.__torch_dispatch__


def test_bnb_optimizer_quant_state():
    try:
        bnb = import_bitsandbytes()
    except ModuleNotFoundError:
        pytest.skip("needs bitsandbytes")
    weights = nn.Parameter(torch.ones(4096))
    weights.grad = torch.ones(4096)
    optimizer = bnb.optim.AdamW8bit([weights])
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    assert state.keys() == {"step", "__bnb_optimizer_quant_state__"}
    keys = {f"{name}{number}" for name in ("state", "qmap", "absmax") for number in (1, 2)}
    assert state["__bnb_optimizer_quant_state__"].keys() >= keys
