"""A Triton driver for a card that isn't there.

A kernel takes Triton's whole path, from specialising its arguments to a binary for the target.
Only its launcher is missing, which would read the arguments' addresses and call the card's driver.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class StubDriver:
    """Making one activates it. Make only one, since a compiled kernel keeps its launcher."""

    def __init__(self, target: str) -> None:
        self.utils, self._target = self, target
        self.launches: list[str] = []  # the kernels' names
        self.files: list[tuple[str, dict[str, str]]] = []  # a name and its paths, for each binary
        triton.knobs.runtime.kernel_load_end_hook.add(self._keep_files)
        triton.runtime.driver.set_active(self)

    def assembly(self, name: str) -> str:
        """Of the first binary of that name."""
        files = next(files for each, files in self.files if each == name)
        return Path(files.get(f"{name}.ptx") or files[f"{name}.amdgcn"]).read_text("utf-8")

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self._target]

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 64 << 10}  # the least of these targets

    def load_binary(self, *_: object) -> tuple[object, None, int, int, int]:
        """A module, a function, registers, spills, and the most threads of a program."""
        return object(), None, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *_: self.launches.append(metadata.name)

    def _keep_files(
        self, module: object, function: object, name: str, files: dict[str, str], key: str
    ) -> None:
        self.files.append((name, files))
