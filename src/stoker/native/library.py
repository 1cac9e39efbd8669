"""Choose, check and load the build of the C library that suits this machine."""

import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, Any

from cffi import FFI

from stoker.errors import SetupError
from stoker.messages import REINSTALL_COMMAND, compiler_advice, warn

if TYPE_CHECKING:
    import numpy as np

INTERFACE_VERSION = 2

_X86_ISAS = ("baseline", "avx2", "avx512")  # each includes those before it
_REINSTALL = f"Install stoker again, with `{REINSTALL_COMMAND}` in its folder."


@dataclass(frozen=True)
class Library:
    """One build. `c` holds the functions and constants of the `csrc/**/*_api.h` headers."""

    isa: str
    ffi: Any  # a cffi.FFI; Any, because its type stubs don't cover struct fields
    c: Any

    def pointer(self, ctype: str, address: int) -> Any:
        """A `ctype *` to memory that the caller keeps alive, such as a tensor's `data_ptr()`."""
        return self.ffi.cast(f"{ctype} *", address)

    @staticmethod
    def dtype(struct_name: str) -> "np.dtype[Any]":
        """The NumPy dtype with the layout of a struct in the headers. Pointers are addresses."""
        return _dtype(_interface().typeof(struct_name))


def load() -> Library:
    """The best build that this machine can run, or the one that STOKER_ISA names."""
    supported = supported_isas()
    isa = os.environ.get("STOKER_ISA", "").strip().lower() or supported[-1]
    if isa not in supported:
        raise SetupError(
            f"STOKER_ISA is {isa!r}, but this machine runs only {', '.join(supported)}. "
            "Name one of those, or unset it to get the best."
        )
    return _open(isa)


@cache
def is_available() -> bool:
    """Whether stoker was installed with its C library. If not, the first call warns.

    For callers that have a reference in PyTorch to use instead.
    """
    is_built = any(_library_path(isa) for isa in ("baseline", "neon"))
    if not is_built:
        warn(_without_library("so its kernels use plain PyTorch, which is slower"))
    return is_built


def _without_library(consequence: str) -> str:
    return (
        f"stoker was installed without its C library, {consequence}. To build it, "
        f"{compiler_advice(platform.system())}. {_REINSTALL}"
    )


@cache
def supported_isas() -> tuple[str, ...]:
    """The builds that this machine can run, the fastest last."""
    if _library_path("neon"):
        return ("neon",)
    if not _library_path("baseline"):
        raise SetupError(_without_library("which this work needs"))
    baseline = _open("baseline")
    best = baseline.ffi.string(baseline.c.stoker_best_isa())
    runnable = _X86_ISAS[: [isa.encode() for isa in _X86_ISAS].index(best) + 1]
    return tuple(filter(_library_path, runnable))  # an old compiler makes only some


@cache
def _open(isa: str) -> Library:
    path = _library_path(isa)
    if path is None:
        raise SetupError(f"stoker's C library for {isa} is not installed. {_REINSTALL}")
    ffi = _interface()
    try:
        c: Any = ffi.dlopen(path)
        version = c.stoker_interface_version()
    except (OSError, AttributeError) as error:
        raise SetupError(f"Could not load {path}: {error}. {_REINSTALL}") from error
    if version != INTERFACE_VERSION:
        raise SetupError(
            f"{path} has interface version {version}, but this stoker needs "
            f"{INTERFACE_VERSION}. {_REINSTALL}"
        )
    return Library(isa, ffi, c)


def _library_path(isa: str) -> str | None:
    found = (file for file in _installed() if file.name.startswith(f"stoker_{isa}."))
    return next(map(str, found), None)


@cache
def _interface() -> FFI:
    """Parse the headers with cffi, without the preprocessor lines that it doesn't support."""
    ffi = FFI()
    for header in _installed():
        if header.name.endswith("_api.h"):
            ffi.cdef(re.sub(r"(?m)^#(?!define).*|\bSTOKER_API\b", "", header.read_text("utf-8")))
    return ffi


@cache
def _dtype(ctype: Any) -> "np.dtype[Any]":
    import numpy as np  # here, so that the doctor can check the library where NumPy is broken

    ffi = _interface()
    size = ffi.sizeof(ctype)
    if ctype.kind == "struct":
        return np.dtype(
            {
                "names": [name for name, _ in ctype.fields],
                "formats": [_dtype(field.type) for _, field in ctype.fields],
                "offsets": [field.offset for _, field in ctype.fields],
                "itemsize": size,
            }
        )
    if ctype.kind == "array":
        item = _dtype(ctype.item)
        return np.dtype((item.base, (ctype.length, *item.shape)))
    if ctype.cname == "_Bool":
        return np.dtype(bool)
    if ctype.cname in ("float", "double"):
        return np.dtype(f"f{size}")
    is_signed = ctype.kind != "pointer" and int(ffi.cast(ctype, -1)) < 0
    return np.dtype(f"i{size}" if is_signed else f"u{size}")


def _installed() -> list[Traversable]:
    folder = files("stoker.native") / "lib"
    return sorted(folder.iterdir(), key=lambda file: file.name) if folder.is_dir() else []
