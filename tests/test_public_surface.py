import subprocess
import sys

from tests.public_surface import PINNED, surface


def test_names_signatures_flags_and_config_keys_are_as_released():
    """A line may be added, or gain an optional argument at its end. No other change is safe."""
    assert list(surface()) == PINNED.read_text().splitlines()


def test_importing_changes_nothing_and_help_needs_no_torch():
    script = """
import builtins, logging, os, signal, sys, warnings

def state():
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    return dict(os.environ), vars(builtins).copy(), logging.root.handlers[:], handlers, sys.path[:]

before = state()
import stoker, stoker.esm, stoker.nnue, stoker.weights
from stoker.cli import main

main(["--help"], standalone_mode=False)
assert not {"torch", "numpy", "pydantic", "rich"} & set(sys.modules)
assert state() == before

import torch, torch._dynamo
before = state()
for module in (stoker, stoker.esm, stoker.nnue, stoker.weights):
    for name in module.__all__:
        getattr(module, name)
assert state() == before
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
