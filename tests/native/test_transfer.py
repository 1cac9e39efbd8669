from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode

from stoker.native import transfer
from stoker.native.transfer import Transfer, send
from tests.native.kernels import never_waiting


def test_other_devices_get_an_ordinary_move():
    tensor = torch.arange(3)
    assert send(tensor, "cpu") is tensor
    assert send(tensor, "meta").is_meta


def test_the_order_of_a_transfer_to_a_mock_gpu(monkeypatch):
    calls = []

    @dataclass
    class Stream:
        name: str
        device = torch.device("cuda", 0)

        def record_event(self):
            return f"the copies on {self.name}"

        def wait_event(self, event):
            calls.append(f"{self.name} waits for {event}")

    streams = [Stream("main")]

    @contextmanager
    def using(stream):
        streams.append(stream)
        yield
        streams.pop()

    class MockGpu(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = dict(kwargs or {})
            if kwargs.pop("pin_memory", False):
                calls.append("pin")
            elif function is torch.Tensor.to:
                calls.append(f"copy on {streams[-1].name}, {kwargs}")
                return args[0]
            return function(*args, **kwargs)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams[-1])
    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(transfer, "_side_stream", lambda device: Stream("side"))
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, s: calls.append(f"keep for {s.name}")
    )
    original = torch.arange(3)
    with MockGpu():
        under_way = Transfer([original], "cuda")
        original.zero_()
        assert calls == ["pin", "copy on side, {'non_blocking': True}"]
        assert under_way.result()[0].tolist() == [0, 1, 2]
    assert calls[2:] == ["main waits for the copies on side", "keep for main"]


@pytest.mark.gpu
def test_no_buffer_is_reused_while_a_busy_gpu_needs_it():
    host, sums = torch.empty(1 << 18, dtype=torch.int32), []
    send(host, "cuda")
    with never_waiting():
        for number in range(100):
            if number % 20 == 0:  # hold up the copies, and then what uses them
                with torch.cuda.stream(transfer._side_stream(torch.device("cuda", 0))):
                    torch.cuda._sleep(10**7)
                torch.cuda._sleep(10**8)
            sums.append(send(host.fill_(number), "cuda:0").sum())
    assert torch.stack(sums).tolist() == [number << 18 for number in range(100)]
