"""Run Triton kernels without a GPU, and compile them for GPUs that are not there."""

import json
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from stoker.native import gpu

# Each with its instruction that loads 16 bytes.
TARGETS = {"sm_80": "ld.global.v4", "sm_90": "ld.global.v4", "gfx942": "global_load_dwordx4"}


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
        _interpret(patch)
        patch.setattr(gpu, "_TRITON_DEVICES", ("cpu",))
        with warnings.catch_warnings():  # masked lanes divide by zero, as they may on a GPU
            warnings.filterwarnings("ignore", ".* encountered in ", RuntimeWarning)
            yield torch.device("cpu")


def _interpret(patch):
    """Most of the interpreter's time would go to two things that change no result.

    It patches the language anew at each call of a function, where once for a module will do. And
    it looks for overflows, which it reports only when debugging.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
    from triton.runtime.jit import JITFunction

    interpreted, patched = cache(InterpretedFunction), set()

    def run(kernel, *arguments, **options):
        patched.clear()
        return interpreted(kernel.fn).run(*arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return interpreted(function.fn).rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return interpreted(function.fn)(*arguments, **options)

    patch.setattr(JITFunction, "run", run)
    patch.setattr(JITFunction, "__call__", call)
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    patch.setattr(interpreter_builder, "options", options)


def spoil(monkeypatch, module, **constants):
    """Change a module's constants, and forget whatever was compiled from it."""
    import triton
    import triton.language as tl

    kernels = import_module(module)
    for name, value in constants.items():
        monkeypatch.setattr(kernels, name, tl.constexpr(value))
    for name, function in vars(kernels).items():
        if isinstance(function, triton.JITFunction):
            fresh = triton.jit(function.fn, do_not_specialize=function.do_not_specialize)
            monkeypatch.setattr(kernels, name, fresh)


@contextmanager
def never_waiting():
    """Raises if torch makes the host wait for a GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compile_for(module, variants, cache_dir, warps=4):
    """For each of TARGETS, the assembly of each variant: a kernel's name, and its arguments.

    An argument is a type ("*fp32", "i32", or "i32:16" for a multiple of 16) or a constexpr's value
    (a type as "fp32"). The module may import nothing of stoker's: that saves importing torch.
    """
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_dir)}
    script = Path(__file__).with_name("compile_kernel.py")
    command = [sys.executable, script, json.dumps([find_spec(module).origin, variants, warps])]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)
