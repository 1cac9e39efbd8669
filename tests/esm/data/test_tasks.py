import math

import pytest

from stoker import StokerError, StokerWarning, limits
from stoker.esm.data.dataset import load_dataset
from stoker.esm.train.config import EsmData
from tests.esm.tiny import random_proteins

pytestmark = pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")

SEQUENCES = random_proteins([8] * 20)
OTHERS = random_proteins([60] * 3, seed=1)


@pytest.fixture
def load(tmp_path):
    """Each row has a sequence of eight residues, and then its cells. Other files are keywords."""

    def load(cells=(), header="label", files=(), **settings):
        rows = [f"{sequence}\t{cell}" for sequence, cell in zip(SEQUENCES, cells, strict=False)]
        texts = {"train": "\n".join([f"sequence\t{header}", *rows])} | dict(files)
        for key, text in texts.items():
            (tmp_path / key).write_text(text)
        paths = {key: tmp_path / key for key in texts}
        return load_dataset(EsmData(validation=0, **paths, **settings), 0)

    return load


def shown(dataset, split="train"):
    """Each row's classes or values, with _ for a masked residue."""
    classes = dataset.task.classes
    return [
        " ".join("_" if math.isnan(x) else classes[int(x)] if classes else str(x) for x in target)
        for _, target in dataset.splits[split]
    ]


@pytest.mark.parametrize(
    ("cells", "header", "first"),
    [
        (["CCEEEHHC", "CHHHHHHC"], "label", "C C E E E H H C"),
        (["iiHHhhoo", "oooooooo"], "label", "i i H H h h o o"),
        (["00011100", "11000000"], "label", "0 0 0 1 1 1 0 0"),
        (["CCEEEHHC\t00111110", "CHHHHHHC\t11111111"], "ss3\tMask", "_ _ E E E H H _"),
        (["[0, 1, 1, 0, 0, 2, 0, 0]", "[0, 0, 0, 0, 0, 0, 0, 0]"], "y", "0 1 1 0 0 2 0 0"),
        (["[-100, 1, 1, 0, 0, 2, 0, -100]"] * 2, "label", "_ 1 1 0 0 2 0 _"),
        (["-100;1;2;3;-1.5;0;0;7"] * 2, "label", "-100.0 1.0 2.0 3.0 -1.5 0.0 0.0 7.0"),
        (["in in TM TM TM out out out"] * 2, "label", "in in TM TM TM out out out"),
        (["0.5;1;2;NaN;-1;0;0;7"] * 2, "label", "0.5 1.0 2.0 _ -1.0 0.0 0.0 7.0"),
    ],
)
def test_labels_of_residues(load, cells, header, first):
    dataset = load(cells, header)
    assert dataset.task.per_residue and shown(dataset)[0] == first


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["Cyt;Mem", "Mem; Cyt", "Nuc"], {}, ["Cyt Mem", "Cyt Mem", "Nuc"]),
        (["a|b", "b|c"], {}, ["a b", "b c"]),
        (["a, b", "a", "b"], {}, ["a b", "a", "b"]),
        (["GO:1 GO:2", "GO:1", "GO:2"], {}, ["GO:1 GO:2", "GO:1", "GO:2"]),
        (["['a', 'b']", "['b']", "[]"], {}, ["a b", "b", ""]),
        (["1;4", "4", "2;4"], {}, ["1 4", "4", "2 4"]),
        (["a,b", "c"], {"task": "multi_label"}, ["a b", "c"]),
    ],
)
def test_several_classes_to_a_row(load, cells, settings, expected):
    dataset = load(cells, **settings)
    assert dataset.task.multi_label and shown(dataset) == expected


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        (["positive", "negative"] * 3, {}),  # as long as the sequences
        (["1.234567", "2.345678", "12345678"], {}),
        (["1,5", "1", "5"], {}),
        (["001", "010", "100"], {}),
        (["0", "1", "10", "11", "110"], {}),
        (["0110", "1000"], {"task": "classification"}),
        (["Kinase, putative", "Kinase", "Pump, putative"], {}),
        (["alpha", "beta", "alpha/beta", "alpha+beta"], {}),
        (["a;b", "b;a", "a"], {"task": "classification"}),
    ],
)
def test_plain_labels_that_resemble_those(load, cells, settings):
    dataset = load(cells, **settings)
    assert len({sample.target for sample in dataset.splits["train"]}) == len(set(cells))
    assert not dataset.task.per_residue and not dataset.task.multi_label


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["CCEEEHHC", "CHHHHHHC", "CHC"], {}, "line 4: .*each of the 8 residues, found 3"),
        (["CCEEEHHC\t111", "CHHHHHHC\t1"], {"header": "y\tmask"}, "line 2: .*mask.*found 3"),
        (["CCEEEHHC\t11112111"] * 2, {"header": "y\tmask"}, "line 2: .*only 0 and 1.*'2'"),
        (["a\t1", "b\t1"], {"header": "y\tok", "mask_column": "ok"}, "as there is a mask"),
        (["0.5;1.5", "2.5;0.1"], {}, "line 2: .*Several targets at once are not supported"),
        (["0 1 0", "1 1 0"], {}, "Several targets"),
        (["0100", "1010"], {}, "line 3: .*each of the 8 residues, found 4 digits"),
        (["0012210000222200", "1000000000022220"], {}, "line 2: .*found 16 digits"),
        (["H" * n + "CCCCCCCCC" for n in range(12)], {}, "12 different labels in 12 rows"),
        (["MKT\t1", "GSH\t0"], {"header": "sequence_b\tlabel"}, "'sequence_b'. Pairs"),
        (["MKT\t1", "GSH\t0"], {"header": "Seq 2\tlabel"}, "'Seq 2'. Pairs"),
        ([], {"files": {"train": ">a INTERACTOR=b TARGET=1\nMK\n"}}, "line 1: .*Pairs"),
    ],
)
def test_what_is_not_supported_gets_an_error(load, cells, options, message):
    with pytest.raises(StokerError, match=message):
        load(cells, **options)


def test_too_many_classes_are_refused(load, monkeypatch):
    monkeypatch.setattr(limits, "MULTI_LABEL_CELLS", 5)
    with pytest.raises(StokerError, match="2 rows times 3 classes"):
        load(["a|b", "b|c"])


def test_other_proteins_get_a_warning_unless_they_are_all_one(load):
    cells = [f"{other}\t{n}" for n, other in enumerate(OTHERS)]
    with pytest.warns(StokerWarning, match="the column 'antigen' were not used"):
        load(cells, "antigen\tlabel")
    load(cells, "sequence_b\tlabel", sequence_column="sequence")
    load([f"{OTHERS[0]}\t{n}" for n in range(3)], "wild_type\tlabel")


def test_a_row_that_is_all_masked_once_cut_is_left_out(load):
    cells = ["CCEEEHHC\t00001111", "CHHHHHHC\t11111111"]
    with pytest.warns(StokerWarning, match="line 2 .*all masked"):
        assert shown(load(cells, "y\tmask", max_residues=4, long="cut")) == ["C H H H"]


def test_a_long_label_with_two_readings_is_refused(load):
    long = "-123,456e" + "0" * 40
    with pytest.raises(StokerError, match="could be"):  # the dots of a shortened label are no mark
        load([long, "2"])


def test_flips_table_and_fasta_read_alike(load):
    rows = [("1.5", "train", ""), ("2.5", "train", "True"), ("0.5", "test", ""), ("3", "train", "")]
    table = load(map("\t".join, rows), "target\tset\tvalidation")
    fasta = "".join(
        f">s{n} TARGET={target} SET={split} VALIDATION={flag or False}\n{SEQUENCES[n]}\n"
        for n, (target, split, flag) in enumerate(rows)
    )
    assert load(files={"train": fasta}).splits == table.splits
    assert [[s.target for s in split] for split in table.splits.values()] == [
        [1.5, 3],
        [2.5],
        [0.5],
    ]


def test_flips_three_files_and_biotrainers_one_read_alike(load):
    files = {
        "train": ">a SET=train VALIDATION=False\nCCH\nHE\n>b SET=train VALIDATION=True\nHHHC\n",
        "sequences": ">b\nGSHM\n>a\nMKTAY\n",
        "masks": ">a\n01111\n>b\n1110\n",
    }
    one = ">a TARGET=CCHHE SET=train MASK=01111\nMKTAY\n>b TARGET=HHHC SET=val MASK=1110\nGSHM\n"
    for dataset in load(files=files), load(files={"train": one}):
        assert (shown(dataset), shown(dataset, "validation")) == (["_ C H H E"], ["H H H _"])
        assert dataset.splits["train"][0].sequence == "MKTAY"
    with pytest.raises(StokerError, match="line 4: expected a mask for b"):
        load(files=files | {"masks": ">a\n01111\n"})


def test_proteingyms_columns(load):
    text = "mutant,mutated_sequence,DMS_score,DMS_score_bin\nM1A,AK,0.5,1\nK2A,MA,-1,0\n"
    assert load(files={"train": text}).listing == [("M1A", "train", 0.5), ("K2A", "train", -1)]
