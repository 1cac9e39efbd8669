"""Run Triton kernels without a GPU, and compile them for GPUs that are not there."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker.native import gpu


@contextmanager
def device_for_triton():
    """The GPU if there is one, or else the CPU with kernels sent to Triton's interpreter.

    No kernel has had its self-check yet. TRITON_INTERPRET can't serve here: it must be set before
    Triton is first imported, and torch imports Triton when an optimizer is built.
    """
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "_choices", {})
        if torch.cuda.is_available():
            yield torch.device("cuda", torch.cuda.current_device())
            return
        from triton.runtime.interpreter import InterpretedFunction
        from triton.runtime.jit import JITFunction

        interpreted = cache(InterpretedFunction)
        patch.setattr(JITFunction, "run", lambda f, *a, **k: interpreted(f.fn).run(*a, **k))
        patch.setattr(JITFunction, "__call__", lambda f, *a, **k: interpreted(f.fn)(*a, **k))
        patch.setattr(gpu, "_TRITON_DEVICES", ("cpu",))
        with np.errstate(all="ignore"):  # masked lanes divide by zero, as they may on a GPU
            yield torch.device("cpu")


def compile_for(target, module, kernel, variants, cache_dir):
    """The assembly of each variant of a kernel, for "sm_80", "sm_90" or "gfx942".

    A variant maps each argument to its type ("*fp32", "i32") or, for a constexpr, to its value (a
    type as "fp32"). The module may import nothing of stoker's: that saves importing torch.
    """
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_dir)}
    script = Path(__file__).with_name("compile_kernel.py")
    command = [
        sys.executable,
        script,
        target,
        find_spec(module).origin,
        kernel,
        json.dumps(variants),
    ]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)
