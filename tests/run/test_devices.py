import multiprocessing
import os
import socket
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from stoker import StokerWarning, free_gpus, pick_device
from stoker.errors import ConfigError, SetupError
from stoker.run import devices
from stoker.run.distributed.group import Group
from stoker.run.distributed.launch import RankInfo
from stoker.run.nvml import driver_cuda_version
from tests.run.fake_nvml import GB, FakeCard, FakeNvml

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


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
        capabilities = [nvml.cards[index].capability for index in order]
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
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


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        (CUDA_13, (6, 1), False),
        (CUDA_13, (7, 0), False),
        (CUDA_13, (7, 5), True),
        (CUDA_13, (8, 7), False),
        (CUDA_13, (8, 9), True),
        (CUDA_13, (12, 1), True),
        (["sm_60", "sm_90"], (6, 1), True),
        (["sm_60", "sm_90"], (12, 0), False),
        (["sm_90", "compute_90"], (12, 0), True),
        (["sm_90", "compute_90"], (8, 6), False),
        (["sm_100a", "compute_100a"], (10, 3), False),
        (["sm_100f"], (10, 3), True),
    ],
)
def test_a_card_is_free_only_if_torch_has_code_for_it(
    cuda, nvml, monkeypatch, built, capability, runs
):
    nvml.cards[0].capability = capability
    cuda(0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    assert free_gpus() == [0] * runs


def test_auto_passes_over_an_old_card_and_a_full_one(cuda, nvml):
    nvml.cards[1].capability, nvml.cards[2].free = (6, 1), 10**6
    cuda(0, 1, 2)
    assert devices.take_device("auto", RankInfo()) == torch.device("cuda", 0)
    cuda(1, 2)
    why = "cuda:0 is sm_61, for which this torch has no code.*cuda:1 is full, with 1 MB free"
    with pytest.warns(StokerWarning, match=why):
        assert devices.take_device("auto", RankInfo()) == torch.device("cpu")
    with pytest.raises(SetupError, match=why):
        devices.take_device("cuda", RankInfo())
    assert devices.take_device("cuda:1", RankInfo()) == torch.device("cuda", 1)


def test_a_rank_is_not_put_on_an_old_card_or_a_full_one(cuda, nvml):
    nvml.cards[1].capability, nvml.cards[2].free = (6, 1), 10**6
    cuda(0, 1, 2)
    assert devices.take_device("auto", RankInfo(0, 3, 0, 3)) == torch.device("cuda", 0)
    for rank, why in [(1, "is sm_61"), (2, "is full")]:
        with pytest.raises(SetupError, match=f"cuda:{rank}, which {why}.*CUDA_VISIBLE_DEVICES"):
            devices.take_device("auto", RankInfo(rank, 3, rank, 3))
    cuda(1)
    with pytest.warns(StokerWarning, match="is sm_61.*Using the CPU"):
        assert devices.take_device("auto", RankInfo(1, 2, 1, 2)) == torch.device("cpu")


def test_a_card_with_no_room_for_a_context_is_full(cuda, nvml, monkeypatch):
    nvml.has_driver = False
    monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=RuntimeError("out of memory")))
    assert free_gpus() == []


def test_this_process_is_no_other_process_under_the_id_that_a_host_gives_it(
    cuda, nvml, monkeypatch
):
    nvml.cards[0].pids, nvml.cards[0].free = [os.getpid() + 1], 0
    nvml.cards[1].pids = [os.getpid() + 1, 1]
    assert free_gpus(idle=True) == [2]
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: GB)
    assert free_gpus(idle=True) == [2, 0]


def test_amd_cards_are_compared_without_a_context(cuda, nvml, monkeypatch, tmp_path):
    cards = []
    for bus, name, used in [(3, "gfx90a:xnack-", 30), (12, "gfx1036", 0), (193, "gfx1100", 2)]:
        place = {"pci_domain_id": 0, "pci_bus_id": bus, "pci_device_id": 0}
        cards.append(SimpleNamespace(uuid=bus, gcnArchName=name, total_memory=64 * GB, **place))
        (folder := tmp_path / f"0000:{bus:02x}:00.0").mkdir()
        (folder / "mem_info_vram_used").write_text(f"{used * GB}\n")
    nvml.has_driver = False
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx1100"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=AssertionError))
    assert (free_gpus(), free_gpus(memory="40GB")) == ([2, 0], [2])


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


def group_of(rank, resources, **local):
    """`rank` among processes that answer with these pairs of a host and a resource."""
    group = Group(timeout=1)
    group.rank, group.world_size = rank, len(resources)
    group.ranks = RankInfo(rank, len(resources), **local)
    names = {resources[rank][0]: socket.gethostname()}
    group.all_gather = lambda _, own: [
        (names.get(host, host), None if own[1] is None else resource)
        for host, resource in resources
    ]
    return group


@pytest.mark.parametrize("is_told", [False, True], ids=["no LOCAL_RANK", "LOCAL_RANK"])
@pytest.mark.parametrize(
    ("hosts", "visible", "expected"),
    [
        ("aaa", [[0], [1], [2]], [0, 0, 0]),  # --gpus-per-task=1
        ("aaa", [[0, 1, 2]] * 3, [0, 1, 2]),
        ("aabb", [[0, 1]] * 4, [0, 1, 0, 1]),
        ("aaa", [[0, 1], [2], [0, 1]], [0, 0, 1]),
    ],
)
def test_each_rank_gets_a_card_of_its_own(
    cuda, nvml, monkeypatch, is_told, hosts, visible, expected
):
    uuids = [[nvml.cards[index].uuid[4:] for index in own] for own in visible]
    for rank, host in enumerate(hosts):
        local = {"local_rank": hosts[:rank].count(host), "local_world_size": hosts.count(host)}
        if is_told:
            monkeypatch.setenv("LOCAL_RANK", str(local["local_rank"]))
        cuda(*visible[rank])
        group = group_of(rank, list(zip(hosts, uuids, strict=True)), **local if is_told else {})
        device = devices.take_device("auto", devices.ranks_on_gpus("auto", group))
        assert device == torch.device("cuda", expected[rank])


def test_two_ranks_are_not_put_on_the_one_card_that_both_see(cuda):
    cuda(0)
    ranks = devices.ranks_on_gpus("auto", group_of(1, [("a", ["aa11"])] * 2))
    with pytest.raises(SetupError, match="needs 2 visible GPUs"):
        devices.take_device("auto", ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
@pytest.mark.parametrize(
    ("others", "expected"), [([], 6), ([("a", {0, 1})] * 2, 2), ([("a", {2}), ("b", {0, 1})], 6)]
)
def test_threads_stay_within_a_quota_and_are_shared_by_ranks_on_the_same_cores(
    monkeypatch, others, expected
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(devices, "cpu_count", lambda **_: 6)
    assert devices.thread_count("auto", group_of(0, [("a", {0, 1}), *others])) == expected
