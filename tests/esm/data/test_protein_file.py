import gzip
import os
import tracemalloc

import pytest

from stoker import StokerError, StokerWarning, limits
from stoker.esm.data.protein_file import ProteinFile

pytestmark = pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")

FASTA = ">a first protein\nMKTAYI\nAKQR\n>b\nGSHMLE\n"
TABLE = "id,sequence,label\na,MKTAYIAKQR,x\nb,GSHMLE,y\n"
EXPECTED = [("a", "MKTAYIAKQR"), ("b", "GSHMLE")]


@pytest.fixture
def read(tmp_path):
    def read(content, max_residues=1022, long="window"):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        proteins = ProteinFile(path, max_residues, long)
        proteins.file.warn()
        return [(protein.id, protein.sequence) for protein in proteins]

    return read


@pytest.mark.parametrize("text", [FASTA, TABLE], ids=["fasta", "table"])
@pytest.mark.parametrize(
    "save",
    [
        str,
        str.lower,
        str.rstrip,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n \n" + text.replace("\n", " \n\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("QR", "QR*"),
        lambda text: text.replace("MKT", "MKT\u00a0"),
        lambda text: "# exported today\n" + text,
    ],
)
def test_files_as_people_save_them(read, text, save):
    assert read(save(text)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace("id,sequence", " ID ,Protein Sequence"),
        "Screen 4; plate 2, March\n,,\n" + TABLE + ",,\n",
        "Sequences,,\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("\nb", "\nid,sequence,label\nb"),
        'Name,Notes,Entry,SEQ\nx,"one, ""two""\nthree",a,"MKTAYI\nAKQR"\ny,,b,GSHMLE\n',
    ],
)
def test_tables_as_spreadsheets_save_them(read, text):
    assert read(text) == EXPECTED


def test_an_alignment_with_bare_headers_and_a_column_of_mutated_sequences(read):
    with pytest.warns(StokerWarning, match="gaps"):
        assert read(">\nMKT\n> \nMaK-\n") == [("line_1", "MKT"), ("line_3", "MAK")]
    assert read("mutant,mutated_sequence\nM1A,AKT\n") == [("M1A", "AKT")]


def test_rows_with_no_id_are_named_by_their_line(read):
    assert read("sequence\nMKT\n\nGSH\n") == [("line_2", "MKT"), ("line_4", "GSH")]


@pytest.mark.parametrize(
    ("text", "warning", "sequences"),
    [
        (">a\nMKT\nA-Y..I\n", r"line 3 \(a\): gaps", ["MKTAYI"]),
        (">a\nMKT*--\n", r"line 2 \(a\): gaps", ["MKT"]),
        (">a\nMKT\n---\n", r"line 3 \(a\): gaps", ["MKT"]),
        (">a\nMKT\nAjY\n", r"line 3 \(J in a\): .* as X", ["MKTAXY"]),
        (">a\nMK*\nTA\n*\n", r"line 2 \(\* in a\)", ["MKXTA"]),
        (">a\nMK\n>b\nacgtacgtnacgt\n", r"line 3 \(b\): .*DNA", ["MK", "ACGTACGTNACGT"]),
        (">a\n\n>b\nMK\n>c\n*\n", r"lines 1 \(a\), 5 \(c\): empty", ["MK"]),
        (">a\nMK\n>a x\nGS\n", r"line 3 \(a, as on 1\): duplicate", ["MK", "GS"]),
        ('id,seq\n"a\nb",MK\nc,\n', r"line 4 \(c\): empty", ["MK"]),
        ("id,seq\na,MK\nb,NA\nc,n/a\n", r"lines 3 \(b\), 4 \(c\): empty", ["MK"]),
        (">a\nM\n" * 9, r"lines 3 .* and 3 more: duplicate", ["M"] * 9),
    ],
)
def test_suspect_input_gets_a_warning_with_the_line(read, text, warning, sequences):
    with pytest.warns(StokerWarning, match=warning):
        assert [sequence for _, sequence in read(text)] == sequences


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found none"),
        ("MKT\n>a\nMKT\n", "line 1: expected a FASTA header.*'MKT'"),
        (">a\nAAA:BBB\n", "line 2: .*Complexes are not supported"),
        (">a\nMKT\nAY1I\n", "line 3: expected amino-acid letters for a, found '1'"),
        (">a\nMKT>b\nMK\n", "line 2: .*found '>'"),
        (">a\nMKß\n", "line 2: .*found 'ß'"),
        (">a\n" + "MK" * 40 + "\n" + ("MK" * 500 + "\n") * 200, "line 102: .*limit of 100,000"),
        (">" + "a" * (limits.PROTEIN_ID_LENGTH + 1) + "\nMK\n", "line 1: the id is longer"),
        ("id,seq,y\na,MK,1,5\n", "line 2: expected 3 cells.*found 4"),
        ('id,seq\na,MK\nb,"MK\nc,MK\n', "line 3: .*quotes"),
        ("id,seq,SEQ\na,MK,MK\n", "line 1: expected one column"),
        ("id,chain\na,MK\n", "line 1: expected a FASTA header.*or a table"),
        (gzip.compress(FASTA.encode())[:-9], "cut or damaged"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input_gets_an_error_with_the_line(read, text, message):
    with pytest.raises(StokerError, match=message):
        read(text)


def test_long_sequences_are_kept_cut_or_refused(read):
    assert read(FASTA, 6, "window") == EXPECTED
    assert read(FASTA, 6, "cut") == [("a", "MKTAYI"), ("b", "GSHMLE")]
    with pytest.raises(StokerError, match="line 1: expected at most 6 residues, found 10 in a"):
        read(FASTA, 6, "refuse")


def test_a_file_that_changes_is_noticed(tmp_path):
    (path := tmp_path / "a.fasta").write_text(FASTA)
    proteins = ProteinFile(path, 1022, "window")
    path.write_text(FASTA + ">c\nMK\n")
    with pytest.raises(StokerError, match="changed while"):
        list(proteins)


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StokerError, match="is a pipe"):
        ProteinFile(tmp_path / "pipe", 1022, "window")


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(count):
        (path := tmp_path / "a.fasta").write_text("".join(f">{n}\nMKV\n" for n in range(count)))
        tracemalloc.start()
        try:
            assert sum(1 for _ in ProteinFile(path, 1022, "window")) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < peak(400) + 100_000
