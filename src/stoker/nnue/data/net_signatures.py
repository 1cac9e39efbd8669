"""How the files of nets are recognised, both to read them and to refuse them as training data."""

import re
from contextlib import suppress
from pathlib import Path

HEADER_MAGIC = b"CBNF"  # some engines put a header before the tensors
STOCKFISH_START = re.compile(rb".\x2f\xf3\x7a", re.DOTALL)  # the first byte differs by version
# In bullet's weights.bin, a tensor is an id, a newline, a u64 that counts its values, and the f32s.
BULLET_RECORD = re.compile(rb"([A-Za-z][\w./-]{0,63})\n(....)\0\0\0\0", re.DOTALL)

_KINDS = {
    STOCKFISH_START: "a Stockfish net",
    re.compile(HEADER_MAGIC): "a net with a CBNF header",
    BULLET_RECORD: "bullet's float checkpoint",
    re.compile(rb'....\0\0\0\0\{"', re.DOTALL): "safetensors weights",
}


def description_path(net: Path) -> Path:
    return net.with_name(f"{net.name}.json")


def kind_of_net(path: Path, start: bytes) -> str | None:
    """For a message. A net with no header and no JSON file can't be told from other bytes."""
    for signature, kind in _KINDS.items():
        if signature.match(start):
            return kind
    if (description := description_path(path)).is_file():
        with suppress(OSError), description.open("rb") as file:
            if b'"architecture":' in file.read(80):
                return "an exported net"
    return None
