"""Private parts of torch that stoker.nnue relies on."""

import pytest
from torch import nn

HOOKS = {
    "forward_pre_hooks": "forward_pre_hook",
    "forward_hooks": "forward_hook",
    "backward_pre_hooks": "full_backward_pre_hook",
    "backward_hooks": "full_backward_hook",
}


@pytest.mark.parametrize(("table", "kind"), HOOKS.items())
def test_module_hook_tables(table, kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}")(print):
        assert getattr(module, f"_{table}")
    assert not getattr(module, f"_{table}")


@pytest.mark.parametrize(("table", "kind"), HOOKS.items())
def test_global_hook_tables(table, kind):
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert getattr(nn.modules.module, f"_global_{table}")
    assert not getattr(nn.modules.module, f"_global_{table}")


def test_module_call_reads_no_other_hook_table():
    read = {name for name in nn.Module._call_impl.__code__.co_names if name.endswith("_hooks")}
    assert read == {prefix + table for prefix in ("_", "_global_") for table in HOOKS}
