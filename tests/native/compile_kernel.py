"""The child process of `kernels.compile_for`. The interpreter leaves Triton unfit to compile."""

import json
import runpy
import sys

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "ptx", "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "ptx", "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "amdgcn", "hsaco"),
}


def assembly_of(kernel, variant, target):
    constants = {each.name: variant[each.name] for each in kernel.params if each.is_constexpr}
    signature = {
        name: "constexpr" if name in constants else variant[name] for name in kernel.arg_names
    }
    for name, value in constants.items():
        if isinstance(value, str) and triton.language.dtype.is_dtype(value):
            constants[name] = triton.language.dtype(value)
    gpu, assembly, binary = TARGETS[target]
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target=gpu)
    assert compiled.asm[binary].startswith(b"\x7fELF")
    return compiled.asm[assembly]


if __name__ == "__main__":
    target, path, name, variants = sys.argv[1:]
    kernel = runpy.run_path(path)[name]
    print(json.dumps([assembly_of(kernel, variant, target) for variant in json.loads(variants)]))
