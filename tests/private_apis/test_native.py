"""The private API that stoker.native uses. The test fails if it changes."""

import sys
import threading

import pytest
import torch

from stoker.native import threads


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use the thread pool")
def test_gomp_parallel_in_libtorch(monkeypatch):
    """Without it, run_in_threads silently falls back on a slower thread pool."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    openmp, ran_on = threads._openmp(), set()
    assert openmp is not None
    note = openmp.ffi.new_handle(lambda: ran_on.add(threading.get_ident()))
    openmp.run(openmp.call_handle, note)
    assert len(ran_on) == 3
