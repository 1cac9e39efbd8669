import sys
import threading

import pytest
import torch

from stoker.native import run_in_threads, threads


@pytest.fixture(params=["openmp", "pool"], autouse=True)
def backend(request, monkeypatch):
    if request.param == "pool":
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield request.param
    torch.set_num_threads(before)


def test_tasks_run_in_parallel(backend):
    barrier = threading.Barrier(3, timeout=60)

    def task(index):
        barrier.wait()
        return threading.current_thread().name

    ours = [name for name in run_in_threads(task, 3) if name.startswith("stoker")]
    assert len(ours) == (0 if backend == "openmp" and sys.platform == "linux" else 2)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_each_task_runs_once_and_answers_in_order(count):
    ran = []
    squares = run_in_threads(lambda index: ran.append(index) or index * index, count)
    assert sorted(ran) == list(range(count))
    assert squares == [index * index for index in range(count)]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_waits_for_the_other_threads(error):
    barrier, finished = threading.Barrier(2, timeout=60), []

    def task(index):
        barrier.wait()
        if index == 0:
            raise error
        threading.Event().wait(0.1)
        finished.append(index)

    with pytest.raises(error):
        run_in_threads(task, 2)
    assert finished == [1]
