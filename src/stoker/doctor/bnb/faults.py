"""Identify the fault of a bitsandbytes install from its files and its error messages."""

import os
import re
from dataclasses import dataclass

from stoker.doctor.bnb import patch
from stoker.doctor.bnb.install import FIRST_WITH_CPU_OPTIMIZERS, Install

_FIRST_FOR_WINDOWS = (0, 43)  # also the first whose wheels say which platform they are for
_FIRST_TO_REFUSE_EMPTY_OVERRIDE = (0, 50)


@dataclass(frozen=True)
class Fault:
    code: str
    cause: str
    fix: str | None = None  # if installing another release won't fix it
    subject: str = ""  # the module or library that is missing


_LINUX_ONLY = Fault("linux-wheel-on-windows", "this release has libraries for Linux only")

# Errors that stop the import. Old releases first print misleading guesses, so these patterns are
# matched against the exception alone. A cause may quote its pattern's group as {0}.
_EXCEPTIONS = [
    (
        r"No module named '?triton\.ops",
        Fault("triton-ops", "it imports triton.ops, which Triton 3.2 removed"),
    ),
    (
        r"No module named '(?!bitsandbytes)([\w.]+)'",
        Fault("missing-dependency", "it imports {0}, which is not installed"),
    ),
    (
        r"'NoneType' object has no attribute 'cu[A-Z]\w+'",
        Fault("no-driver", "it found a CUDA runtime but no driver (libcuda.so), and went on"),
    ),
    (r"WindowsPath' is not (?:iterable|a container)", _LINUX_ONLY),
]
# Errors that may only be logged, before a different failure. Causes are listed before effects.
_MESSAGES = [
    (
        r"(GLIBC(?:XX)?_[\d.]+)'? not found",
        Fault("glibc", "its library needs {0}, which this system's libraries are too old for"),
    ),
    (
        r"(lib(?:cu|nv)\w+\.so\.\d[\d.]*): cannot open",
        Fault("cuda-runtime-missing", "the library that it chose needs {0}, which is not found"),
    ),
    (
        r"no kernel image is available",
        Fault("no-kernel-image", "its library has no code for this generation of GPU"),
    ),
    (
        r"libbitsandbytes_cpu\.\w+: cannot open",
        Fault("unbuilt", "even its CPU library is missing, as in a checkout that was never built"),
    ),
    (
        r"binary not found|No compatible \w+ binary|not find the bitsandbytes \w+ binary"
        r"|Required library version not found|compile library for specific version",
        Fault("no-cuda-binary", "it has no library for the version of CUDA in use"),
    ),
    (
        r"libbitsandbytes_cpu\.\w+: undefined symbol|not available in CPU-only version",
        Fault("cpu-library-loaded", "it found no GPU, and its CPU library has no optimizers"),
    ),
]


def find_fault(install: Install) -> Fault | None:
    """Why the optimizer didn't step, or None if it did."""
    step = install.step
    if step.error is None:
        return None
    if "torch" not in step.facts:
        return Fault("needs-torch", "it can't be tried, as torch won't start", "fix torch first")
    return (
        _fault_in_files(install)
        or _match(_EXCEPTIONS, step.error)
        or (stale_override(install) if install.has_gpu else None)
        or _match(_MESSAGES, f"{step.error}\n{step.output}")
        or _guess_fault(install)
    )


def _fault_in_files(install: Install) -> Fault | None:
    """A fault that the installed files show. It takes precedence over the error message."""
    system, libraries = install.environment.system, install.files.get("libraries", [])
    if install.shadow and install.release:
        cause = f"Python imports {install.shadow}, which pip didn't install"
        return Fault("shadowed", cause, f"move {install.shadow} away, or take it off PYTHONPATH")
    if install.release and install.release < _FIRST_FOR_WINDOWS:
        if system == "Windows" and not any(name.endswith(".dll") for name in libraries):
            return _LINUX_ONLY
        if system != "Windows" and (system, install.environment.machine) != ("Linux", "x86_64"):
            cause = "its libraries are for x86-64 Linux; pip takes it where no newer wheel fits"
            return Fault("no-wheel-for-platform", cause)
    is_syntax_error = re.match(r"(Syntax|Indentation|Tab)Error", install.step.error or "")
    if is_syntax_error and install.files.get("changed"):
        return Fault("broken-patch", "an edit of its source left it invalid")
    return None


def stale_override(install: Install) -> Fault | None:
    """The fault, if BNB_CUDA_VERSION is set and names no usable library."""
    value, cuda = os.environ.get("BNB_CUDA_VERSION"), install.step.facts.get("cuda") or ""
    if value is None or (not value and (install.release or ()) < _FIRST_TO_REFUSE_EMPTY_OVERRIDE):
        return None
    shipped = any(f"_cuda{value}." in name for name in install.files.get("libraries", []))
    if shipped and (not cuda or value[:2] == cuda[:2]):
        return None
    cause = f"BNB_CUDA_VERSION={value!r} names none of its libraries that suit this torch"
    return Fault("stale-override", cause, "unset BNB_CUDA_VERSION")


def _match(symptoms: list[tuple[str, Fault]], text: str) -> Fault | None:
    for pattern, fault in symptoms:
        if found := re.search(pattern, text):
            subject = "".join(found.groups())
            return Fault(fault.code, fault.cause.format(subject), subject=subject)
    return None


def _guess_fault(install: Install) -> Fault:
    if not install.files.get("libraries"):
        return Fault("unbuilt", "it has no native library, as in a checkout that was never built")
    if install.files.get("changed") and not patch.is_only_change(install):
        return Fault("broken-patch", "its files were changed after it was installed")
    if install.step.facts.get("imported") and "error" in install.step.facts:
        if not install.has_gpu and (install.release or ()) < FIRST_WITH_CPU_OPTIMIZERS:
            return Fault("needs-gpu", "torch sees no GPU, and this release's optimizers need one")
        if "without GPU support" in install.step.output:
            return Fault("cpu-library-loaded", "it missed the GPU, and loaded its CPU library")
    doing = "an optimizer step" if install.step.facts.get("imported") else "its import"
    return Fault("step-failed", f"{doing} failed")
