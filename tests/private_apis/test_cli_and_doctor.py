"""The undocumented behaviour of torch that the command line and the doctor rely on."""

import pytest
import torch
from torch.distributed import TCPStore


def test_default_cpu_allocator_names_itself_when_memory_runs_out():
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        torch.empty(1 << 58)


@pytest.mark.parametrize("option", ["master_listen_fd", "use_libuv"])
def test_tcp_store_lists_its_options_in_its_docstring(option):
    assert option in TCPStore.__init__.__doc__
