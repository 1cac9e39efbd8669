import os
import threading

import joblib
import numpy as np
import pytest

from stoker import parallel_map, terminal
from stoker.errors import ConfigError

WAYS = [{"jobs": 1}, {"jobs": 2}, {"jobs": 2, "threads": True}]


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_results_are_those_of_a_loop(way):
    pairs = [(n, n + 1) for n in range(50)]
    assert parallel_map(sum, pairs, **way) == [sum(pair) for pair in pairs]
    assert parallel_map(pow, iter(pairs), unpack=True, kwargs={"mod": 7}, **way) == [
        pow(*pair, mod=7) for pair in pairs
    ]
    assert parallel_map(sum, [], **way) == []
    large = [np.ones(1 << 18), np.ones(1 << 18)]  # past the size at which joblib shares arrays
    assert parallel_map(lambda array: array.__iadd__(1).sum(), large, **way) == [1 << 19] * 2


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_the_failing_item_is_named(way):
    with pytest.raises(ValueError, match="invalid literal") as caught:
        parallel_map(int, ["1", "2", "three", "4"], **way)
    assert caught.value.__notes__ == ["parallel_map failed on item 2: 'three'"]


def test_an_exception_that_cannot_be_rebuilt_still_names_its_item():
    class Awkward(Exception):
        def __init__(self, path, reason):
            super().__init__(f"{path}: {reason}")

    def check(path):
        if path == "b":
            raise Awkward(path, "is cut")

    with pytest.raises(RuntimeError, match=r"b: is cut'\)\nparallel_map failed on item 1: 'b'"):
        parallel_map(check, "ab", jobs=2)


def test_the_bar_counts_items_as_they_finish(monkeypatch):
    """The first item can end only after the second has been counted."""
    counted = threading.Event()
    monkeypatch.setattr(terminal.Progress, "advance", lambda self: counted.set())
    work = [lambda: counted.wait(60) and "first", lambda: "second"]
    assert parallel_map(lambda item: item(), work, jobs=2, threads=True) == ["first", "second"]


@pytest.mark.parametrize("jobs", [None, -1, -2])
def test_one_core_does_the_work_in_this_process(monkeypatch, jobs):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert joblib.cpu_count() == 1
    assert parallel_map(lambda _: os.getpid(), range(3), jobs=jobs) == [os.getpid()] * 3


def test_no_jobs_is_refused():
    with pytest.raises(ConfigError, match="jobs"):
        parallel_map(int, "12", jobs=0)


def test_one_item_starts_no_process():
    assert parallel_map(lambda _: os.getpid(), ["only"], jobs=8) == [os.getpid()]
