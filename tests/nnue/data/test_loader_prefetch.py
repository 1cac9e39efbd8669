"""A loader prefetches one batch for any device but the CPU, with no other visible effect."""

import threading
from importlib.resources import files
from itertools import islice

import pytest
import torch

from stoker import StokerError
from stoker.nnue import BatchLoader
from stoker.nnue.data import prefetch
from stoker.nnue.data.batch import PackedBatch, tensors_of
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.loader import TrainingLoader
from tests.native.kernels import never_waiting

GAMES = str(files("stoker.nnue") / "configs" / "demo.vf")


def loader_of(device="cpu", wdl=lambda batches: batches % 7 / 7):
    """An epoch has a few batches."""
    return BatchLoader(GAMES, 1500, wdl=wdl, holdout=0.01, part="holdout", device=device)


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Batches for the meta device stay on the CPU, so that their values can be seen."""
    if request.param == "meta":
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor.clone())
    return request.param


def contents(batch):
    return batch.stm.tolist(), batch.nstm.tolist(), batch.target.tolist()


def test_batches_epochs_and_states_are_those_of_the_cpu(device):
    with loader_of(device) as ahead, loader_of() as plain:
        while plain.epoch < 2:
            (is_new, batch), (expected_new, expected) = ahead.next_batch(), plain.next_batch()
            assert (is_new, contents(batch)) == (expected_new, contents(expected))
            assert ahead.state_dict() == plain.state_dict()
        assert list(map(contents, ahead)) == list(map(contents, plain))


def test_loading_a_state_drops_the_batch_ahead(device):
    with loader_of(device) as loader:
        state, (_, first) = loader.state_dict(), loader.next_batch()
        loader.load_state_dict(state)
        assert contents(loader.next_batch()[1]) == contents(first)


def test_the_next_batch_is_sent_before_this_one_is_given(monkeypatch):
    sent, transfer = [], prefetch.Transfer
    monkeypatch.setattr(prefetch, "Transfer", lambda *args: sent.append(1) or transfer(*args))
    with BatchLoader(GAMES, 64, shuffle=False, device="meta") as loader:
        for given, batch in enumerate(islice(loader, 3), start=1):
            assert batch.stm.is_meta
            assert len(sent) == given + 1


def test_the_device_may_change_between_batches():
    with loader_of() as loader, loader_of() as plain:
        assert loader.next_batch("meta")[1].target.is_meta
        plain.next_batch()
        assert contents(loader.next_batch()[1]) == contents(plain.next_batch()[1])


def test_an_error_waits_for_its_own_batch():
    with loader_of("meta", wdl=lambda batches: 2 * batches) as loader:
        loader.next_batch()
        state = loader.state_dict()
        with pytest.raises(StokerError, match="wdl is 2"):
            loader.next_batch()
        assert loader.state_dict() == state


@pytest.fixture(params=[False, True], ids=["expanded", "packed"])
def threaded(request):
    """Makes a run's loader for two CPU threads, like that of `loader_of`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    options = {"holdout": 0.01, "part": "holdout", "packed": request.param}
    yield lambda wdl: TrainingLoader(Catalog(), GAMES, 1500, wdl=wdl, **options)
    torch.set_num_threads(threads)


def test_a_thread_changes_neither_batches_nor_states(threaded):
    callers = set()

    def wdl(batches):
        callers.add(threading.current_thread())
        return batches % 7 / 7

    with threaded(wdl) as ahead, loader_of() as plain:
        while plain.epoch < 2:
            state = ahead.state_dict()
            assert state == plain.state_dict()
            if state["batches"] % 3 == 1:
                ahead.next_batch()
                ahead.load_state_dict(state)
            (is_new, batch), (expected_new, expected) = ahead.next_batch(), plain.next_batch()
            batch = batch.expanded() if isinstance(batch, PackedBatch) else batch
            assert is_new == expected_new
            assert all(map(torch.equal, tensors_of(batch), tensors_of(expected)))
    (other,) = callers - {threading.current_thread()}
    assert not other.is_alive()


def test_an_error_on_the_thread_waits_for_its_own_batch(threaded):
    with threaded(lambda batches: 2 * batches) as loader:
        loader.next_batch()
        state = loader.state_dict()
        for _ in range(2):
            with pytest.raises(StokerError, match="wdl is 2"):
                loader.next_batch()
            assert loader.state_dict() == state


@pytest.mark.gpu
def test_the_host_does_not_wait_for_a_card():
    with loader_of("cuda") as loader, never_waiting():
        assert all(batch.stm.is_cuda and batch.stm.dtype == torch.int16 for batch in loader)
