"""Diagnose a Python environment. Only child processes import packages that may be broken."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from stoker.doctor.bnb.advice import check_bitsandbytes
from stoker.doctor.bnb.install import Install
from stoker.doctor.bnb.repair import check_last_repair
from stoker.doctor.environment import Environment
from stoker.doctor.findings import Finding
from stoker.doctor.gpus import check_gpus, check_torch
from stoker.doctor.interpreter import Interpreter
from stoker.doctor.runtime import (
    check_free_space,
    check_kernels,
    check_library,
    check_rendezvous,
    free_port,
)
from stoker.errors import SetupError

__all__ = ["examine"]


def examine(python: Interpreter) -> list[Finding]:
    try:
        environment = Environment.of(python)
    except SetupError as error:
        fix = "make the environment again, or give --python another"
        return [Finding("python", "fail", str(error), "python-broken", fix)]
    with ThreadPoolExecutor(max_workers=4) as pool:
        try:
            return list(_findings(environment, pool))
        finally:
            python.stop()  # after Ctrl-C, the pool would wait for the probes


def _findings(environment: Environment, pool: ThreadPoolExecutor) -> Iterator[Finding]:
    python, modules = environment.python, environment.modules
    # First and alone, since each later probe takes some memory on the GPUs.
    driver = Interpreter(sys.executable, python.timeout).probe("driver")
    bnb = pool.submit(Install.examine, environment) if "bitsandbytes" in modules else None
    native = python.probe("native") if "stoker" in modules else None
    torch = python.probe("torch_build")
    torch_works = "gpus" in torch.facts
    port, seconds = str(free_port()), str(python.timeout / 2)
    ranks = ["0", "1"] if torch_works else []
    rendezvous = [pool.submit(python.probe, "rendezvous", rank, port, seconds) for rank in ranks]

    yield environment.finding()
    yield check_torch(environment, torch, driver)
    yield from check_gpus(driver)
    if native is None:
        yield Finding("C library", "ok", "not checked, as stoker is not installed there")
    else:
        yield (library := check_library(native, environment.system))
        if torch_works and library.status != "fail":
            cpu_path = "plain PyTorch" if native.error else "C"
            yield from check_kernels(python.probe("kernels", cpu_path))
    if torch_works:
        yield check_rendezvous([rank.result() for rank in rendezvous])
    yield from check_free_space()
    if bnb:
        yield from check_bitsandbytes(bnb.result())
    yield from check_last_repair(environment)
