"""The tensors of a `torch.save` file that `weights_only` refuses because of what lies beside them.

Nothing that the pickle names is imported or called. Each class or function becomes an empty
stand-in that records its arguments, and tensors are built afterwards from those records.

Giving such stand-ins to `weights_only`, through `safe_globals`, would not do. That loader can't
fill a subclass of dict or list, such as a defaultdict or Lightning's hyperparameters, and reads no
pickle protocol above 2. `get_unsafe_globals_in_checkpoint` doesn't read the format from before
zip. And the list of safe globals is shared, so another thread's `torch.load` would get stand-ins.

A pickle can call only what it has got hold of, and has three ways to get anything but plain data:
`find_class` and `persistent_load`, which are replaced here, and copyreg's extension codes, which
are refused.
"""

import io
import mmap
import pickle
import pickletools
import sys
import zipfile
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import torch

from stoker.weights.files.weight_file import Unreadable, from_array

_STORAGE_DTYPES = {
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.QInt8Storage": torch.int8,
    "torch.QUInt8Storage": torch.uint8,
    "torch.QInt32Storage": torch.int32,
}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_ARRAY_CODES = {np.dtype(code).str[1:] for code in "?bBhHiIlLqQefdFD"}
_OLD_MAGIC = 0x1950A86A20F9469CFC6C  # starts a file from before torch.save used zip
_ZIP_HEADER_BYTES = 30  # before a member's name; the last four give two lengths


class _StandIn:
    """Takes the place of an object, and keeps what the pickle would have built it from."""

    origin = ""  # the full name of the class or function
    args: tuple[Any, ...]
    state: Any
    entries: dict[object, object]

    def __new__(cls, *args: object, **_: object) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, {}
        return self

    def __call__(self, *args: object, **_: object) -> "_StandIn":
        return _StandIn(*args)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def extend(self, items: Iterable[object]) -> None:
        """Lists are left out, here as everywhere."""


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, _Storage], origins: list[str]) -> None:
        start = file.tell()
        for opcode, index, position in pickletools.genops(file):
            if opcode.name.startswith("EXT"):  # a cache can answer these without find_class
                raise ValueError(f"its pickle has a copyreg extension code at byte {position}")
            # The unpickler would allocate a table as long as a damaged index says.
            if opcode.name.endswith("PUT") and int(index or 0) > (position or 0):
                raise ValueError(f"its pickle has an impossible index at byte {position}")
        end = file.tell()
        file.seek(start)
        super().__init__(io.BytesIO(file.read(end - start)), encoding="latin1")
        self._storages, self._origins = storages, origins

    def find_class(self, module: str, name: str) -> type[_StandIn]:
        self._origins.append(origin := f"{module}.{name}")
        return type("StandIn", (_StandIn,), {"origin": origin})

    def persistent_load(self, saved: Any) -> object:
        if saved[0] == "module":  # the old format stores a module's class with its source
            return saved[1]
        _, kind, key, _, count, *view = saved
        if any(view):
            raise ValueError("it has views of storages, which torch last wrote in version 0.4")
        dtype = _STORAGE_DTYPES[kind.origin.replace(".cuda.", ".")]
        return self._storages.setdefault(key, _Storage(key, dtype, count * dtype.itemsize))


def read_tensors(file: BinaryIO) -> tuple[object, list[str]]:
    """Nested dictionaries of tensors, or None, and the classes and functions that the file names.

    The tensors are views of a copy-on-write mapping. A damaged file can raise anything.
    """
    storages: dict[str, _Storage] = {}
    origins: list[str] = []
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    read = _read_zip if mapping[:2] == b"PK" else _read_old_format
    content, data = read(file, torch.frombuffer(mapping, dtype=torch.uint8), storages, origins)
    if wrong := [key for key, storage in storages.items() if len(data[key]) != storage.nbytes]:
        raise ValueError(f"its storage {wrong[0]} has another size than its tensors need")
    # Lightning can keep a second copy of a model among its hyperparameters.
    has_state_dict = isinstance(content, dict) and "state_dict" in content
    tensors = _Rebuilder(data, inside_objects=not has_state_dict).rebuild(content)
    return tensors, list(dict.fromkeys(origins))


def _read_zip(
    file: BinaryIO, whole: torch.Tensor, storages: dict[str, _Storage], origins: list[str]
) -> tuple[object, dict[str, torch.Tensor]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def read(name: str) -> torch.Tensor:
            member = members[name]
            if member.compress_type != zipfile.ZIP_STORED:
                return from_array(np.frombuffer(archive.read(member), np.uint8))
            start = member.header_offset + _ZIP_HEADER_BYTES
            start += int(whole[start - 4 : start].numpy().view("<u2").sum())
            return whole.narrow(0, start, member.file_size)

        order = read("byteorder").numpy().tobytes().decode() if "byteorder" in members else "little"
        if order != sys.byteorder:
            raise ValueError(f"it was saved on a {order}-endian machine")
        pickled = io.BytesIO(read("data.pkl").numpy().tobytes())
        content = _Unpickler(pickled, storages, origins).load()
        return content, {key: read(f"data/{key}") for key in storages}


def _read_old_format(
    file: BinaryIO, whole: torch.Tensor, storages: dict[str, _Storage], origins: list[str]
) -> tuple[object, dict[str, torch.Tensor]]:
    """Five pickles, then each storage as its number of elements and its bytes."""
    if _Unpickler(file, storages, origins).load() != _OLD_MAGIC:
        return None, {}
    _, _, content, keys = (_Unpickler(file, storages, origins).load() for _ in range(4))
    data = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * storages[key].dtype.itemsize
        data[key] = whole.narrow(0, file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    return content, data


class _Rebuilder:
    """Turns stand-ins into tensors and dictionaries, and drops whatever holds no tensor.

    A float beside a tensor is kept, since it may be that tensor's scale.
    """

    def __init__(self, data: dict[str, torch.Tensor], *, inside_objects: bool) -> None:
        self._data, self._inside_objects = data, inside_objects
        self._done: dict[int, object] = {}

    def rebuild(self, value: object) -> object:
        if not isinstance(value, dict | _StandIn):
            return value if isinstance(value, float) else None
        if id(value) not in self._done:
            self._done[id(value)] = None  # a config's nodes refer to their parents
            build = self._dictionary if isinstance(value, dict) else self._object
            self._done[id(value)] = build(value)  # type: ignore[arg-type]
        return self._done[id(value)]

    def _dictionary(self, entries: dict[Any, Any]) -> dict[str | int, object] | None:
        named = {key: value for key, value in entries.items() if isinstance(key, str | int)}
        rebuilt = {key: self.rebuild(value) for key, value in named.items()}
        kept = {key: value for key, value in rebuilt.items() if value is not None}
        return None if all(isinstance(value, float) for value in kept.values()) else kept

    def _object(self, found: _StandIn) -> object:
        module, _, name = found.origin.rpartition(".")
        match module.partition(".")[0], name:
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._tensor(found.args[0].dtype, found.args[:4], found.args[6:])
            case "torch", "_rebuild_tensor_v3":
                return self._tensor(_DTYPES[found.args[6].origin], found.args[:4], found.args[7:])
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self.rebuild(found.args[0])
            case "torch", "_rebuild_from_type_v2":
                function, kind, arguments, _ = found.args
                is_plain = kind.origin in ("torch.Tensor", "torch.nn.parameter.Parameter")
                return self._object(function(*arguments)) if is_plain else Unreadable(kind.origin)
            case "torch", _ if name.startswith("_rebuild_"):
                return Unreadable(name.removeprefix("_rebuild_").replace("_", " "))
            case "numpy", "_reconstruct":
                return _array(*found.state[1:])
            case "numpy", "scalar" if found.args[0].args[0] in ("f2", "f4", "f8"):
                number = _array((), found.args[0], False, found.args[1])
                return None if number is None else number.item()
            case "numpy", "_frombuffer" if len(found.args) == 4:  # as protocol 5 pickles it
                data, kind, shape, order = found.args
                return _array(shape, kind, order == "F", data)
            case "collections", "OrderedDict" if found.args:  # as Python 2 pickled it
                return self._dictionary(dict(found.args[0]))
        return self._dictionary(found.entries or self._attributes(found.state))

    def _attributes(self, state: object) -> dict[Any, Any]:
        """An object's attributes; for an nn.Module, what its state_dict() would hold."""
        if not (self._inside_objects and isinstance(state, dict)):
            return {}
        if "_modules" not in state:
            return state
        unsaved = state.get("_non_persistent_buffers_set", ())
        unsaved = unsaved.args[0] if isinstance(unsaved, _StandIn) else unsaved
        tables = [state[table] for table in ("_parameters", "_buffers", "_modules")]
        entries = [table.entries if isinstance(table, _StandIn) else table for table in tables]
        return {key: item for each in entries for key, item in each.items() if key not in unsaved}

    def _tensor(
        self, dtype: torch.dtype, view: tuple[Any, ...], flags: tuple[dict[str, bool], ...]
    ) -> torch.Tensor:
        storage, offset, shape, stride = view
        raw = self._data[storage.key]
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # A storage of its own, so that as_strided checks against this member's bounds.
        flat = torch.frombuffer(raw.numpy(), dtype=dtype)
        if flat.data_ptr() % dtype.itemsize:
            flat = raw.clone().view(dtype)
        tensor = flat.as_strided(shape, stride, offset)
        marks = flags[0] if flags else {}
        tensor = tensor.conj() if marks.get("conj") else tensor
        return tensor.neg() if marks.get("neg") else tensor


def _array(shape: tuple[int, ...], kind: _StandIn, fortran: bool, data: Any) -> torch.Tensor | None:
    if kind.args[0] not in _ARRAY_CODES:
        return None
    if isinstance(data, _StandIn):  # protocol 2 stores bytes as a call that encodes text
        data = data.args[0] if data.args else ""
    raw = data.encode("latin1") if isinstance(data, str) else data
    array = np.frombuffer(raw, np.dtype(kind.args[0]).newbyteorder(kind.state[1]))
    return from_array(array.reshape(shape, order="F" if fortran else "C"))
