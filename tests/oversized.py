"""Input past each limit, and the commands and functions that must refuse it.

Most of it would take a gigabyte to hold, but is sparse or compressed, and so is quick to write.
"""

import gzip
import json
import re
import resource
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import torch
from click.testing import CliRunner

import stoker
from stoker import limits
from stoker.cli import main
from stoker.errors import StokerError
from stoker.esm.model.architecture import config_of
from stoker.nnue import BatchLoader, Network
from stoker.reading import zstd
from tests.esm.tiny import TINY

MEMORY_CAP = 256 << 20  # beyond what the process holds already
STATUS = Path("/proc/self/status")

MIB = 1 << 20
RECORD = b"rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1 | 20 | 0.5\n"
DEEP_JSON = b'{"a":' + b"[" * 500_000
ESM_CONFIG = json.dumps(config_of(TINY)).encode()
LONG_LINE = f"limit of {limits.LINE_BYTES:,} bytes"
LARGE_HEADER = f"limit of {limits.HEADER_BYTES:,}"


class Case(NamedTuple):
    action: str | Callable[[], object]  # the arguments of `stoker`, or a call
    says: str
    files: dict[str, bytes | Callable[[Path], object]] = {}  # noqa: RUF012
    stdin: bytes = b""

    def write_files(self):
        for name, content in self.files.items():
            path = Path(name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content) if isinstance(content, bytes) else content(path)

    def refusal(self):
        """The message, or nothing if the input is accepted. Any other failure is raised."""
        if isinstance(self.action, str):
            result = CliRunner().invoke(
                main, self.action.split(), self.stdin, catch_exceptions=False
            )
            return result.stderr if result.exit_code else ""
        try:
            self.action()
        except StokerError as error:
            return str(error)
        return ""


@contextmanager
def memory_cap():
    held = int(re.search(r"VmData:\s*(\d+) kB", STATUS.read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY_CAP, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def gigabyte(start=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(1024 * MIB)

    return write


def packed(start=b"", repeated=b"A", compress=gzip.compress):
    def write(path):
        path.write_bytes(compress(start) + compress(repeated * (MIB // len(repeated))) * 1024)

    return write


def safetensors(header):
    return len(header).to_bytes(8, "little") + header


def nested(depth, keys):
    """A file of torch.save, whose dictionaries each hold the next under all of `keys`."""
    inner = {"weight": torch.zeros(1)}
    outer = reduce(lambda held, _: dict.fromkeys(keys, held), range(depth), inner)
    return partial(torch.save, outer)


def config(content, says):
    return Case("config c.yaml", says, {"c.yaml": content})


def demo(overrides, says):
    return Case(f"train nnue-demo {overrides}", says)


def weights(name, content, says):
    return Case(f"weights {name}", says, {name: content})


def chess(content, says):
    return Case("nnue convert input -o out --to bullet", says, {"input": content})


def embed(content, says, model_config=ESM_CONFIG):
    files = {"input": content, "m/config.json": model_config}
    return Case("esm embed input -o out.npz --model m", says, files)


def fine_tune(overrides, says, files):
    arguments = f"train esm-finetune model.name=m data.train=t.csv {overrides}"
    return Case(arguments, says, files | {"m/config.json": ESM_CONFIG})


def net(description, says):
    return Case("nnue eval n.bin", says, {"n.bin": bytes(64), "n.bin.json": description})


ALIAS_BOMB = "a0: &a0 [0]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 10)}]\n" for level in range(12)
)
CHAIN = {f"c{n or ''}.yaml": b"defaults: [c%d.yaml]" % (n + 1) for n in range(300)}
MANY_SIZES = {"w": {"dtype": "U8", "shape": [0] * 65, "data_offsets": [0, 0]}}
HUGE_HEADER = gigabyte((1000 * MIB).to_bytes(8, "little") + b"{")
ZERO_NET = bytes(2 * (768 * 8 + 8 + 16 + 1))
LONG_RECORD = RECORD * 100 + b"8/" * (2 * MIB)

CASES = {
    "config: size": config(packed(repeated=b"# a comment\n"), f"{limits.CONFIG_BYTES:,} bytes"),
    "config: blank lines": config(packed(repeated=b"\n"), f"{limits.CONFIG_BYTES:,} bytes"),
    "config: line": config(packed(b"a: "), LONG_LINE),
    "config: nesting": config(b"a: " + b"[" * 100, f"{limits.CONFIG_DEPTH} deep"),
    "config: endless nesting": config(b"a: " + b"[" * 500_000, "nest"),
    "config: values": config(b"a: [" + b"0," * 500_000 + b"]", f"{limits.CONFIG_NODES:,} keys"),
    "config: aliases": config(ALIAS_BOMB.encode(), f"{limits.CONFIG_NODES:,} keys"),
    "config: aliases of text": config(
        b"a: &a " + b"x" * 500_000 + b"\nb: [" + b"*a," * 5000 + b"]", "aliases may stand for"
    ),
    "config: defaults": Case("config c.yaml", f"{limits.CONFIG_FILES} files", CHAIN),
    "config: parts of a key": demo("a." * 10_000 + "a=1", f"{limits.CONFIG_DEPTH} parts"),
    "config: load_config": Case(
        lambda: stoker.load_config("c.yaml"), "deep", {"c.yaml": b"{a: " * 100_000}
    ),
    "report: line": Case("report r", LONG_LINE, {"r/metrics.jsonl": packed()}),
    "report: deep JSON": Case("report r", "expected a JSON", {"r/metrics.jsonl": DEEP_JSON}),
    "weights: header": weights("w.safetensors", HUGE_HEADER, LARGE_HEADER),
    "weights: VarBuilder.open": Case(
        lambda: stoker.VarBuilder.open("w.bin"), LARGE_HEADER, {"w.bin": HUGE_HEADER}
    ),
    "weights: VarBuilder.from_bytes": Case(
        lambda: stoker.VarBuilder.from_bytes(b"\xff" * 8 + b"{}"), LARGE_HEADER
    ),
    "weights: deep header": weights("w.safetensors", safetensors(DEEP_JSON), "not valid JSON"),
    "weights: dimensions": weights(
        "w.safetensors", safetensors(json.dumps(MANY_SIZES).encode()), "impossible shape"
    ),
    "weights: index": weights("w.index.json", gigabyte(b"{"), LARGE_HEADER),
    "weights: deep index": weights("w.index.json", DEEP_JSON, "not valid JSON"),
    "weights: pickle's depth": weights("w.pt", nested(40, "a"), f"{limits.PICKLE_DEPTH} levels"),
    "weights: pickle's entries": weights(
        "w.pt", nested(12, "abcdefghij"), f"{limits.PICKLE_ENTRIES:,} entries"
    ),
    "nnue: batch size": demo("data.batch_size=1000000000", f"{limits.BATCH_SIZE}"),
    "nnue: validation": demo("data.validation_positions=1000000000", f"{limits.BATCH_SIZE}"),
    "nnue: shuffle buffer": demo("data.shuffle_buffer=1000000000", "shuffle_buffer"),
    "nnue: hidden size": demo("model.hidden=1000000", f"{limits.HIDDEN_SIZE}"),
    "nnue: layer's width": demo("model.layers=[1000000]", f"{limits.HIDDEN_SIZE}"),
    "nnue: layers": demo("model.layers=[8,8,8,8,8,8,8,8,8]", "model.layers"),
    "nnue: output buckets": demo("model.output_buckets=1000000", "model.output_buckets"),
    "nnue: king buckets": demo(f"model.king_buckets=[{'0,' * 63}1000000]", "model.king_buckets"),
    "nnue: all weights": demo(
        "model.hidden=4096 model.layers=[4096,4096] model.output_buckets=32",
        f"{limits.NETWORK_WEIGHTS:,}",
    ),
    "nnue: BatchLoader": Case(lambda: BatchLoader("x", 10**9), "batch_size", {"x": RECORD}),
    "nnue: Network": Case(lambda: Network(10**6), f"{limits.HIDDEN_SIZE}"),
    "nnue: first line": chess(packed(), "line 1"),
    "nnue: line": chess(LONG_RECORD, "line 101"),
    "nnue: line in zstd": chess(packed(RECORD * 100, b"8/", zstd.compress), "line 101"),
    "nnue: line for BatchLoader": Case(
        lambda: list(BatchLoader("x", 64)), "line 101", {"x": gzip.compress(LONG_RECORD)}
    ),
    "nnue: binpack chunk": chess(
        gigabyte(b"BINP" + (1000 * MIB).to_bytes(4, "little")), f"{limits.BINPACK_CHUNK_BYTES}"
    ),
    "nnue: PGN game": chess(
        packed(b'[Event "x"]\n[Result "1-0"]\n\n1. e4 {'), f"{limits.PGN_GAME_BYTES:,}"
    ),
    "nnue: net": Case("nnue eval n.bin", "expected at most", {"n.bin": gigabyte()}),
    "nnue: net's JSON": net(gigabyte(b"{"), f"{limits.CONFIG_BYTES:,}"),
    "nnue: net's deep JSON": net(DEEP_JSON, "expected JSON"),
    "nnue: line of a FEN": Case(
        "nnue eval n.bin", LONG_LINE, {"n.bin": ZERO_NET}, stdin=b"8/" * MIB
    ),
    "esm: line in gzip": embed(packed(b">p\n"), LONG_LINE),
    "esm: line in zstd": embed(packed(b">p\n", compress=zstd.compress), LONG_LINE),
    "esm: line in UTF-16": embed(packed(">p\n".encode("utf-16"), b"A\0"), LONG_LINE),
    "esm: residues": embed(packed(b">p\n", b"MKVLAWY\n"), f"{limits.PROTEIN_RESIDUES:,}"),
    "esm: id": embed(b">" + b"p" * 500_000 + b"\nMKV\n", f"{limits.PROTEIN_ID_LENGTH:,}"),
    "esm: table's line": embed(packed(b"id,sequence\np,"), LONG_LINE),
    "esm: table's cell": embed(packed(b'id,sequence\np,"', b"MKVLAWY\n"), "131072"),
    "esm: config.json": embed(b">p\nMKV\n", f"{limits.CONFIG_BYTES:,}", gigabyte(b"{")),
    "esm: deep config.json": embed(b">p\nMKV\n", "recursion", DEEP_JSON),
    "esm: batch size": fine_tune("data.batch_size=1000000000", f"{limits.BATCH_SIZE}", {}),
    "esm: line of a training table": fine_tune("", LONG_LINE, {"t.csv": packed()}),
    "esm: line of ids": fine_tune(
        "data.ids.test=ids", LONG_LINE, {"t.csv": b"id,sequence,label\np,MKV,a\n", "ids": packed()}
    ),
}
