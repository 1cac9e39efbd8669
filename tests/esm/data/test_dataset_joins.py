import pytest

from stoker import StokerError, StokerWarning
from stoker.esm.data.dataset import load_dataset
from stoker.esm.train.config import EsmData

pytestmark = pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")

FASTA = """\
>sp|P1|ONE_HUMAN First protein, isoform 1 OS=Homo sapiens
MKT
AYI
>tr|Q2|TWO_MOUSE Second protein
GSHM
>unused and faulty
MK1
>sp|P1-2|ONE_HUMAN First protein, isoform 2
MKTA
>mutant 1
MAA
>mutant 2
MCC
>1abc_A
MDD
>1abc_a
MEE
"""


@pytest.fixture
def load(tmp_path):
    def load(names, header="Entry", fasta=FASTA, **settings):
        (sequences := tmp_path / "a.fasta").write_text(fasta, "utf-16", newline="\r\n")
        rows = [f"{name};{index},5\n" for index, name in enumerate(names)]
        (table := tmp_path / "a.csv").write_text(f"Screen 4;\n{header};Tm\n{''.join(rows)};\n")
        settings = {"train": table, "sequences": sequences, "validation": 0} | settings
        return load_dataset(EsmData(**settings), 0)

    return load


@pytest.mark.parametrize(
    ("ids", "sequences"),
    [
        (["Q2", "P1", "P1-2"], ["GSHM", "MKTAYI", "MKTA"]),
        (["two_mouse", "sp|P1|ONE_HUMAN"], ["GSHM", "MKTAYI"]),
        ([">tr|Q2|TWO_MOUSE  Second protein", "mutant 2", "mutant 1"], ["GSHM", "MCC", "MAA"]),
        (["1abc_a", "1abc_A"], ["MEE", "MDD"]),
    ],
)
def test_each_label_gets_the_sequence_of_its_id(load, ids, sequences):
    assert load(ids).splits["train"] == [(each, n + 0.5) for n, each in enumerate(sequences)]


def test_a_row_with_no_sequence_is_left_out_and_not_given_a_similar_one(load):
    with pytest.warns(StokerWarning, match=r"a.csv, lines 4 \(P1 K2A\), 5 \(P\): .*data.sequences"):
        assert load(["P1", "P1 K2A", "P", "Q2"]).splits["train"] == [("MKTAYI", 0.5), ("GSHM", 3.5)]


def test_a_sequence_is_reported_at_its_own_line(load):
    with pytest.warns(StokerWarning, match=r"a.fasta, line 5 \(tr\|Q2\|TWO_MOUSE\): gaps"):
        load(["P1", "Q2"], fasta=FASTA.replace("GSHM", "GS-HM"))
    with pytest.raises(StokerError, match=r"a.fasta, line 1: expected at most 4 residues"):
        load(["Q2", "P1"], max_residues=4, long="refuse")


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (["Q2", "ONE_HUMAN"], {}, r"a.csv, line 4: .*a.fasta, line 1 and .*a.fasta, line 8"),
        (["Q2", "mutant"], {}, "found different ones"),
        (["1", "2"], {}, r"line 3: .*such as 'sp\|P1\|ONE_HUMAN', found '1'.*data.id_column"),
        (["P1", "Q2"], {"fasta": ""}, "a.fasta: expected protein sequences, found none"),
        (["P1", "Q2"], {"header": "Gene"}, "headed 'id'.*data.id_column"),
        (["P1", "Q2"], {"sequences": None}, "FASTA file, give that as data.sequences"),
        (["P1", "Q2"], {"fasta": "id,sequence\nP1,MK\n"}, "a.fasta, line 1: expected a FASTA"),
    ],
)
def test_bad_input_gets_an_error(load, ids, options, message):
    with pytest.raises(StokerError, match=message):
        load(ids, **options)


def test_fasta_in_the_place_of_the_table_gets_advice(load, tmp_path):
    with pytest.raises(StokerError, match=r"Give a FASTA file of sequences as data\.sequences"):
        load([], train=tmp_path / "a.fasta", sequences=None)


def test_files_of_ids_take_uniprots_long_and_short_ids(load, tmp_path):
    (listed := tmp_path / "test.txt").write_text("Q2\n>sp|P1-2|ONE_HUMAN First protein\n")
    dataset = load(["P1", "tr|Q2|TWO_MOUSE", "P1-2", "mutant 1"], ids={"test": listed})
    assert [sample.sequence for sample in dataset.splits["test"]] == ["GSHM", "MKTA"]
