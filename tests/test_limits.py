import csv
import re
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from stoker import limits
from stoker.cli import main
from stoker.esm.model.architecture import CONTEXT
from stoker.nnue import BatchLoader
from stoker.nnue.data.plugin import MAX_LIBRARY_BATCH_SIZE
from stoker.nnue.model import architecture, features
from stoker.nnue.train.config import NnueData, NnueModel
from stoker.run.folder import RunFolder
from stoker.run.logs import MetricsLog
from stoker.run.schema import RunSettings
from tests.oversized import CASES, MEMORY_CAP, RECORD, STATUS, memory_cap

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"

needs_linux = pytest.mark.skipif(not STATUS.exists(), reason="caps memory as only Linux can")


def test_the_page_gives_each_limit_as_the_code_has_it():
    rows = re.findall(r"(?m)^\| (.+?) \| ([\d,]+)( MiB)? \|", PAGE.read_text())
    stated = {what: int(number.replace(",", "")) << 20 * bool(mib) for what, number, mib in rows}
    named = {name: getattr(limits, name) for name in dir(limits) if name.isupper()}
    expected = {what: named.pop(name) for what, name in IN_LIMITS.items()} | elsewhere()
    assert stated == expected
    assert not named, "the page leaves these out"


IN_LIMITS = {
    "Bytes in a line": "LINE_BYTES",
    "`--nproc`": "PROCESSES",
    "Bytes in an opening book": "BOOK_BYTES",
    "Lines in an opening book": "BOOK_LINES",
    "Lines in an engine's answer": "ENGINE_ANSWER_LINES",
    "Bytes in a config": "CONFIG_BYTES",
    "Keys and values": "CONFIG_NODES",
    "Levels of nesting": "CONFIG_DEPTH",
    "Levels of `${...}`": "CONFIG_REFERENCE_DEPTH",
    "Files": "CONFIG_FILES",
    "Bytes in a safetensors header": "HEADER_BYTES",
    "Dimensions of a tensor": "TENSOR_DIMENSIONS",
    "Levels of dictionaries": "PICKLE_DEPTH",
    "Entries of dictionaries": "PICKLE_ENTRIES",
    "`data.batch_size`": "BATCH_SIZE",
    "`model.hidden`": "HIDDEN_SIZE",
    "Features in a custom set": "FEATURES",
    "Active features of a set": "ACTIVE_FEATURES",
    "Weights in a network": "NETWORK_WEIGHTS",
    "Bytes in a binpack chunk": "BINPACK_CHUNK_BYTES",
    "Bytes in a PGN game": "PGN_GAME_BYTES",
    "Residues in a sequence": "PROTEIN_RESIDUES",
    "Characters in an id": "PROTEIN_ID_LENGTH",
    "Rows times classes of a multi-label table": "MULTI_LABEL_CELLS",
}


def elsewhere():
    def most(section, key):
        schema = section.model_json_schema()["properties"][key]
        return schema.get("anyOf", [schema])[0]["maximum"]

    return {
        "`data.batch_size` with `data.library`": MAX_LIBRARY_BATCH_SIZE,
        "`data.shuffle_buffer`": most(NnueData, "shuffle_buffer"),
        "`model.layers`": architecture.MAX_LAYERS,
        "`model.king_buckets`": features.MAX_KING_BUCKETS,
        "`model.output_buckets`": most(NnueModel, "output_buckets"),
        "Pieces on a board": features.MAX_PIECES,
        "Residues that the model sees at once": CONTEXT,
        "Characters in a table's cell": csv.field_size_limit(),
        "`run.threads`": most(RunSettings, "threads"),
    }


@needs_linux
def test_the_cap_holds():
    with memory_cap(), pytest.raises(MemoryError):
        bytearray(3 * MEMORY_CAP)


@needs_linux
@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_under_a_memory_cap(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CASES[name].write_files()
    with memory_cap():
        message = CASES[name].refusal()
    assert CASES[name].says in message
    assert len(message) < 1000


def test_the_widest_usual_network_is_within_the_limit_on_weights():
    model = NnueModel(hidden=4096, king_buckets=list(range(64)), output_buckets=32, layers=[32, 32])
    assert model.architecture.input_buckets == 64


def test_resuming_holds_no_more_than_a_row_of_the_metrics(tmp_path):
    rows = "".join(f'{{"step": {step}, "loss": 0.5}}\n' for step in range(1, 10_001))
    (tmp_path / "metrics.jsonl").write_text(rows)
    tracemalloc.start()
    try:
        with closing(MetricsLog()) as log:
            log.open(RunFolder(tmp_path), 10_000)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "metrics.jsonl").read_text() == rows
    assert peak < 4 * len(rows)


@needs_linux
def test_weighted_entries_keep_no_file_open(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(20)]
    for file in files:
        file.write_bytes(RECORD * 20_000)  # several blocks, of which a batch needs one
    before = psutil.Process().num_fds()
    with BatchLoader(files, 200, weights=[1] * 20, shuffle=False, shuffle_buffer=20) as loader:
        loader.next_batch("cpu")
        assert psutil.Process().num_fds() <= before + 1


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_running_out_of_memory_is_a_message(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path(f"greedy_{library}.py").write_text(
        f"import {library}\ndef train(run, config): {library}.empty(1 << 58)"
    )
    Path("config.yaml").write_text(f"recipe: greedy_{library}:train")
    result = CliRunner().invoke(main, ["train", "config.yaml"], catch_exceptions=False)
    assert "Error: Out of memory" in result.stderr
