"""Prints the assembly of the fused step's kernels, and the names of those that spill registers.

The process must have interpreted none.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import triton

from benchmarks.gpu.stub_driver import StubDriver
from stoker.nnue import Network
from stoker.nnue.data.batch import PackedBatch
from stoker.nnue.kernels.fused_cpu import LossSettings
from stoker.nnue.kernels.fused_gpu import GpuStep


def spills(name, files):
    if binary := files.get(f"{name}.cubin"):
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]) > 0
    assembly = Path(files[f"{name}.amdgcn"]).read_text()
    return int(re.search(r"vgpr_spill_count: +(\d+)", assembly)[1]) > 0


def assembly_of(target, settings, loss):
    driver, network = StubDriver(target), Network(**settings)
    step = GpuStep(network.architecture, LossSettings(*loss), dict(network.named_parameters()), 32)
    optimizer = torch.optim.AdamW(network.parameters())
    for _ in range(2):  # the second time, the binaries are launched directly
        first = driver.launches.copy()
        driver.launches.clear()
        step.backward(PackedBatch(torch.zeros(32, 8, dtype=torch.int32)))
        step.update(optimizer, {})
    assert driver.launches == first
    assembly = {name: driver.assembly(name) for name, _ in driver.files}
    return assembly, [name for name, files in driver.files if spills(name, files)]


if __name__ == "__main__":
    target, settings, (power, l1, win_rate) = json.loads(sys.argv[1])
    print(json.dumps(assembly_of(target, settings, (power, l1, tuple(win_rate)))))
