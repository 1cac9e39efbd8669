"""Prints the assembly of the fused step's kernels, in a process that has interpreted none."""

import json
import sys

import torch

from benchmarks.gpu.stub_driver import StubDriver
from stoker.nnue import Network
from stoker.nnue.data.batch import PackedBatch
from stoker.nnue.kernels.fused_cpu import LossSettings
from stoker.nnue.kernels.fused_gpu import GpuStep


def assembly_of(target, settings, loss):
    driver, network = StubDriver(target), Network(**settings)
    step = GpuStep(network.architecture, LossSettings(*loss), dict(network.named_parameters()), 32)
    optimizer = torch.optim.AdamW(network.parameters())
    for _ in range(2):  # the second time, the binaries are launched directly
        step.backward(PackedBatch(torch.zeros(32, 8, dtype=torch.int32)))
        step.update(optimizer, {})
    assert driver.launches[-8:] == driver.launches[: len(driver.assembly)][-8:]
    return driver.assembly


if __name__ == "__main__":
    target, settings, (power, l1, win_rate) = json.loads(sys.argv[1])
    print(json.dumps(assembly_of(target, settings, (power, l1, tuple(win_rate)))))
