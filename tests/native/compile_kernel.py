"""The child process of `kernels.compile_for`. The interpreter leaves Triton unfit to compile."""

import json
import runpy
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from stoker.native.gpu import LAUNCH_OPTIONS

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "ptx", "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "ptx", "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "amdgcn", "hsaco"),
}


def source_of(kernel, arguments):
    """Specialised as a launch would: torch's tensors start at multiples of 16 bytes."""
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr:
            signature[name] = "constexpr"
            constants[name] = triton.language.dtype(value) if isinstance(value, str) else value
        else:
            signature[name] = value.removesuffix(":16")
            if value.startswith("*") or value.endswith(":16"):
                hints[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, hints)


def assembly_of(source, target, warps):
    gpu, assembly, binary = TARGETS[target]
    compiled = triton.compile(source, target=gpu, options={"num_warps": warps} | LAUNCH_OPTIONS)
    assert compiled.asm[binary].startswith(b"\x7fELF")
    return compiled.asm[assembly]


if __name__ == "__main__":
    path, variants, warps = json.loads(sys.argv[1])
    kernels = runpy.run_path(path)
    sources = [source_of(kernels[name], arguments) for name, arguments in variants]
    print(json.dumps({to: [assembly_of(each, to, warps) for each in sources] for to in TARGETS}))
