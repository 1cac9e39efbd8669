"""Reading W&B's .wandb files, which lose their last 32 KiB or so when a run is killed."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stoker.run.folder import PROGRESS_KEYS

# After its own header, a file is a LevelDB log: records in chunks that stay within blocks.
_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 1 << 15
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_ENDS_RECORD = (1, 4)  # the kinds of a whole record, and of the last part of one


def last_step_after_kill(files: Sequence[Path]) -> int | None:
    """The last step in a run's files, newest first, or None unless its last start was killed."""
    for path in files:
        step = None
        for record in _records(path):
            if record.HasField("exit") and path == files[0]:
                return None
            row = {item.key or ".".join(item.nested_key): item for item in record.history.item}
            if row.keys() >= {*PROGRESS_KEYS}:  # else the script logged it
                step = int(row["step"].value_json)
        if step is not None:
            return step
    return -1 if files else None


def _records(path: Path) -> Iterator[Any]:
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined, unused-ignore]

    with path.open("rb") as file:
        record, start = b"", _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while start + _CHUNK_HEADER.size <= len(block):
                _, size, kind = _CHUNK_HEADER.unpack_from(block, start)
                start += _CHUNK_HEADER.size + size
                record += block[start - size : start]
                if kind in _ENDS_RECORD and start <= len(block):
                    yield Record.FromString(record)
                    record = b""
            start = 0
