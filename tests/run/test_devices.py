import multiprocessing
import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch

from stoker import StokerWarning, free_gpus, pick_device
from stoker.errors import ConfigError, SetupError
from stoker.run import devices
from stoker.run.nvml import driver_cuda_version
from tests.run.fake_nvml import GB, FakeCard, FakeNvml


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    """Three cards, and a torch that can't use them until `cuda` says so."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(devices, "_claims", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cards = [
        FakeCard("GPU-aa11", 10 * GB),
        FakeCard("GPU-bb22", 70 * GB, pids=[1]),
        FakeCard("GPU-bb33", 40 * GB, pids=[os.getpid()]),
    ]
    fake = FakeNvml(monkeypatch, cards)
    yield fake
    assert fake.users == 0


@pytest.fixture
def cuda(nvml, monkeypatch):
    """Have CUDA see the cards with these NVML indices, in this order."""

    def see(*order):
        uuids = [SimpleNamespace(uuid=nvml.cards[index].uuid[4:]) for index in order]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(order))
        monkeypatch.setattr(torch.cuda, "get_device_properties", uuids.__getitem__)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (55 * GB, 80 * GB))

    see(0, 1, 2)
    return see


@pytest.mark.parametrize(
    ("need", "expected"),
    [
        ({}, [1, 2, 0]),
        ({"memory": 40 * GB}, [1, 2]),
        ({"memory": "40 GiB"}, [1]),
        ({"idle": True}, [2, 0]),
        ({"prefer": [0, 7, 2]}, [0, 2, 1]),
        ({"prefer": 2}, [2, 1, 0]),
        ({"prefer": [0], "memory": "20GB"}, [1, 2]),
    ],
)
def test_order_and_needs(cuda, need, expected):
    assert free_gpus(**need) == expected
    assert pick_device(**need) == torch.device("cuda", expected[0])


def test_cards_are_matched_by_uuid_not_by_order(cuda, nvml):
    cuda(2, 0, 1)
    assert free_gpus() == [2, 0, 1]
    nvml.cards[2].uuid = "MIG-cc44"
    cuda(0, 2)
    assert free_gpus(idle=True) == [1, 0]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("0, 2", [1, 0]),
        ("2,0,1", [2, 0, 1]),
        ("GPU-aa,GPU-bb22", [1, 0]),
        ("0,-1,1", [0]),
        ("GPU-bb", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_holds_without_cuda(nvml, monkeypatch, listed, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert free_gpus() == expected


def test_what_a_card_cannot_tell(nvml, request):
    nvml.cards[0].lost = True
    nvml.cards[1].unsupported = ("memory", "name")
    nvml.cards[2].unsupported = ("processes",)
    assert (free_gpus(), free_gpus(memory=1), free_gpus(idle=True)) == ([2, 1], [2], [])
    request.getfixturevalue("cuda")(1, 2)
    assert free_gpus(memory="50GB") == [0]  # CUDA's figure stands in for the driver's
    nvml.has_driver = False
    assert pick_device() == torch.device("cuda", 0)


def test_without_a_usable_gpu(nvml, recwarn):
    assert driver_cuda_version() == (12, 4)
    assert pick_device() == torch.device("cpu")
    assert "torch can't use this machine's GPU" in str(recwarn.pop(StokerWarning).message)
    nvml.has_driver = False
    assert (free_gpus(), pick_device(), driver_cuda_version()) == ([], torch.device("cpu"), None)
    assert not recwarn
    with pytest.raises(SetupError, match="No GPU is visible"):
        pick_device(otherwise="wait")


def test_falling_back_or_failing_says_why(cuda):
    why = "cuda:0 has 10 GB free, not 50 GB; cuda:1 is used by another process; cuda:2 has 40"
    with pytest.warns(StokerWarning, match=why):
        assert pick_device(memory="50GB", idle=True) == torch.device("cpu")
    with pytest.raises(SetupError, match=why):
        pick_device(memory="50GB", idle=True, otherwise="fail")


def test_waiting(cuda, nvml, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += seconds
        nvml.cards[0].free = 80 * GB if clock.now >= 100 else 0

    clock.sleep = sleep
    monkeypatch.setattr(devices, "time", clock)
    with pytest.raises(SetupError, match="No GPU is free"):
        pick_device(memory="75GB", otherwise="wait", timeout=7)
    assert clock.now == 7
    with pytest.warns(StokerWarning):
        assert pick_device(memory="75GB", timeout=3) == torch.device("cpu")
    assert clock.now == 10
    assert pick_device(memory="75GB", otherwise="wait") == torch.device("cuda", 0)
    assert clock.now == 100


@pytest.mark.skipif(sys.platform != "linux", reason="the fakes reach the children by fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_runs_started_together_take_different_cards_until_they_end(cuda):
    fork = multiprocessing.get_context("fork")
    start, picks = fork.Barrier(2), fork.SimpleQueue()

    def run():
        start.wait()
        picks.put((pick_device().index, pick_device().index))
        fork.Event().wait()

    runs = [fork.Process(target=run, daemon=True) for _ in range(2)]
    try:
        for each in runs:
            each.start()
        assert {picks.get(), picks.get()} == {(1, 1), (2, 2)}
        assert free_gpus() == [0]
    finally:
        for each in runs:
            each.kill()
            each.join()
    assert free_gpus() == [1, 2, 0]


@pytest.mark.parametrize(
    "need",
    [{"memory": "lots"}, {"memory": -1}, {"otherwise": "gpu"}, {"timeout": -1}, {"prefer": "0,1"}],
)
def test_bad_arguments(nvml, need):
    with pytest.raises(ConfigError, match=next(iter(need))):
        pick_device(**need)
