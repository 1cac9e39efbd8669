"""The findings for a bitsandbytes install: its fault, the ways to fix it, and warnings."""

import re
from collections.abc import Iterator
from pathlib import Path

from stoker.doctor.bnb import patch
from stoker.doctor.bnb.faults import Fault, find_fault, stale_override
from stoker.doctor.bnb.install import Install
from stoker.doctor.findings import Finding, shell_line

_CHECK = "bitsandbytes"
_FIRST_WITH_OVERRIDE = (0, 41)


def check_bitsandbytes(install: Install) -> Iterator[Finding]:
    fault = find_fault(install)
    if fault is None:
        detail = f"{install.version}; an 8-bit step on {install.step.facts['device']} works"
        patched = ", with stoker's patch" if patch.is_only_change(install) else ""
        yield Finding(_CHECK, "ok", detail + patched)
    else:
        detail = f"{install.version}: {fault.cause}\n{install.step.error}"
        fix = fault.fix or "\nor: ".join(_remedies(install, fault))
        yield Finding(_CHECK, "fail", detail, fault.code, fix)
    yield from _warnings(install, fault)


def _remedies(install: Install, fault: Fault) -> Iterator[str]:
    """The ways to fix the fault, the best first."""
    environment = install.environment
    if release := install.replacement:
        yield environment.doctor_command("--fix")
        yield shell_line(*install.install_command(release))
    elif not install.has_wheels:
        yield f"build it from source, as {environment.system} {environment.machine} has no wheel"
    elif install.working_release is None:
        yield "move to Python 3.10 and torch 2.4 or later, which 0.50 needs"
    if patch.applies_to(install):
        yield f"to stay on {patch.RELEASE}, {environment.doctor_command('--fix', '--dll', 'FILE')}"
    if other := _fix_for_same_release(install, fault):
        yield other
    if not release:
        yield "use stoker.AdamW8bit instead"


def _fix_for_same_release(install: Install, fault: Fault) -> str | None:
    match fault.code:
        case "missing-dependency" if fault.subject in ("numpy", "packaging", "scipy"):
            return shell_line(*install.environment.pip("install", fault.subject))
        case "cuda-runtime-missing":
            return f"add the folder that holds {fault.subject} to LD_LIBRARY_PATH"
        case "no-cuda-binary" if build := _nearest_build(install):
            return f"set BNB_CUDA_VERSION={build}"
        case "cpu-library-loaded" | "needs-gpu" if not install.step.facts.get("cuda"):
            return "on a machine with a GPU, install a torch that is built for CUDA"
    return None


def _nearest_build(install: Install) -> int | None:
    """The install's library for the closest CUDA of torch's major version: 124 for 12.6."""
    cuda = install.step.facts.get("cuda")
    if not cuda or (install.release or ()) < _FIRST_WITH_OVERRIDE:
        return None
    wanted = int("".join(cuda.split(".")[:2]))
    builds = map(int, re.findall(r"_cuda(\d+)\.", " ".join(install.files.get("libraries", []))))
    usable = [build for build in builds if build // 10 == wanted // 10]
    return min(usable, key=lambda build: (build > wanted, abs(build - wanted)), default=None)


def _warnings(install: Install, fault: Fault | None) -> Iterator[Finding]:
    changed = install.files.get("changed")
    if changed and not patch.is_only_change(install):
        names = ", ".join(name.removeprefix("bitsandbytes/") for name in changed[:5])
        detail = f"{len(changed)} file(s) differ from what pip installed (RECORD): {names}"
        again = shell_line(*install.install_command(install.version))
        fix = f"to have this release's own files back: {again}"
        yield Finding(_CHECK, "warn", detail, "patched-by-hand", fix)
    if (override := stale_override(install)) and override != fault:
        yield Finding(_CHECK, "warn", override.cause, override.code, override.fix)
    # Probes don't import from the working folder, but the user's scripts there will.
    shadows = [] if fault and fault.code == "shadowed" else [install.shadow]
    for here in (Path("bitsandbytes/__init__.py"), Path("bitsandbytes.py")):
        if here.is_file() and str(here.absolute().parent) != install.files.get("folder"):
            shadows.append(Path(here.parts[0]).absolute())
    for shadow in filter(None, shadows):
        detail = f"scripts may import {shadow} instead of what pip installed"
        yield Finding(_CHECK, "warn", detail, "shadowed", f"move {shadow} away")
