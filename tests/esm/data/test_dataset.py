import pytest

from stoker import StokerError, StokerWarning
from stoker.esm.data.dataset import load_dataset
from stoker.esm.train.config import EsmData
from tests.esm.tiny import random_proteins

pytestmark = pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")

SEQUENCES = random_proteins([10] * 40)


@pytest.fixture
def load(tmp_path):
    """TableRow n has the id pn and the n-th of SEQUENCES, and then `cells[n]`."""

    def load(cells, header="label", separator=",", seed=0, **settings):
        rows = [f"p{n}{separator}{SEQUENCES[n]}{separator}{cell}" for n, cell in enumerate(cells)]
        path = tmp_path / "table.csv"
        path.write_text("\n".join([separator.join(["id", "sequence", header]), *rows]), "utf-8")
        return load_dataset(EsmData(**{"train": path, "validation": 0} | settings), seed)

    return load


def targets(dataset):
    return [sample.target for sample in dataset.splits["train"]]


def rows(dataset):
    return [[SEQUENCES.index(s.sequence) for s in split] for split in dataset.splits.values()]


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1.5", "-2e-1", ".5", "+3"], ",", [1.5, -0.2, 0.5, 3]),
        (["1,5", "\u22120,25", "1.234,5", "1.234"], ";", [1.5, -0.25, 1234.5, 1234]),
        (['"1,5"', '"2,250"'], ",", [1.5, 2.25]),
        (["1,234", "2,500"], ";", [1.234, 2.5]),
        (["1.234", "2.500"], ";", [1.234, 2.5]),
        (["1,234", "2.5", "1 000.5"], "\t", [1234, 2.5, 1000.5]),
        (["45%", "7,5 %"], ";", [45, 7.5]),
        ([str(n) for n in range(11)], ",", list(range(11))),
    ],
)
def test_numbers_as_people_write_them(load, cells, separator, values):
    dataset = load(cells, separator=separator)
    assert not dataset.task.classes and targets(dataset) == values


@pytest.mark.parametrize(
    ("cells", "settings", "classes", "indices"),
    [
        (["b", "a", "b"], {}, ("a", "b"), [1, 0, 1]),
        (["10", "2", "2.0", "-1"], {}, ("-1", "2", "10"), [2, 1, 1, 0]),
        (["a\u00a0b", "a  b", "e\u0301", "\u00e9"], {}, ("a b", "\u00e9"), [0, 0, 1, 1]),
        (["60S", "40S"], {}, ("40S", "60S"), [1, 0]),
        (["3.4.21", "2.7.1"], {}, ("2.7.1", "3.4.21"), [1, 0]),
        (["5%", "10%"], {"task": "classification"}, ("10%", "5%"), [1, 0]),
        (["+", "-", "Na"], {}, ("+", "-", "Na"), [0, 1, 2]),
        (["1.10", "1.1"], {"task": "classification"}, ("1.1", "1.10"), [1, 0]),
        (["0", "1"], {"task": "regression"}, (), [0, 1]),
    ],
)
def test_classes(load, cells, settings, classes, indices):
    dataset = load(cells, **settings)
    assert (dataset.task.classes, targets(dataset)) == (classes, indices)


@pytest.mark.parametrize(
    ("cells", "warning", "expected"),
    [
        (["a", "", "b", "NA"], r"lines 3 \(p1\), 5 \(p3\): rows with no label", [0, 1]),
        (["a", "#DIV/0!", "b", "#NAME?"], r"lines 3 \(p1\), 5 \(p3\): rows with no", [0, 1]),
        (["Golgi", "golgi", "Golgi", "x"], r"line 3 \(golgi as Golgi\)", [0, 0, 0, 1]),
    ],
)
def test_odd_labels_get_a_warning(load, cells, warning, expected):
    with pytest.warns(StokerWarning, match=warning):
        assert targets(load(cells)) == expected


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1,234", "2,500"], {"separator": "\t"}, "line 2: .*could be 1.234 or 1234"),
        ([*(f"{n}.5" for n in range(20)), ">100"], {}, "line 22: expected a number.*'>100'"),
        (["0.5", "1.5", "2.5", "n.d."], {}, "line 5: expected a number.*'n.d.'"),
        (["0.5 nM", "12 nM", "3 µM"], {}, "line 2: expected a number.*'0.5 nM'.*no unit"),
        (["61.5 ± 2", "48.1 ± 1.5"], {}, "line 2: expected a number"),
        (["45.5%", "0.3"], {}, "line 2: expected a number"),
        (["1", "1e999"], {"task": "regression"}, "line 3: expected a number"),
        (["a", "a"], {}, "nothing to learn"),
        (["a,1", "b,2"], {"header": "tm,ph"}, "line 1: .*id, sequence, tm, ph.*label_column"),
        (["a", "b"], {"split_column": "fold"}, "headed 'fold'"),
        (["a,train", "b,holdout"], {"header": "label,set"}, "line 3: .*found 'holdout'"),
        (["a,test", "b,test"], {"header": "label,set"}, "no row is left to train on"),
    ],
)
def test_bad_input_gets_an_error(load, cells, options, message):
    with pytest.raises(StokerError, match=message):
        load(cells, **options)


def test_label_column_is_the_only_other_one_or_is_named(load):
    assert targets(load(["1.5", "2"], "Tm (°C)")) == [1.5, 2]
    assert targets(load(["a,1.5", "b,2"], "site,Tm (°C)", label_column="tm")) == [1.5, 2]
    assert targets(load(["9,1.5", "8,2"], "Tm (°F),Tm", label_column="tm")) == [1.5, 2]
    assert targets(load(["a,1.5", "b,2"], "label,Melting Point", label_column="melting_point")) == [
        1.5,
        2,
    ]


@pytest.mark.parametrize("header", ["label,set", "TARGET,Split"])
def test_splits_from_a_column(load, header):
    cells = ["a,train", "b,Training", "a,val", "b,TEST", "a,valid"]
    assert rows(load(cells, header, validation=0.5)) == [[0, 1], [2, 4], [3]]


def test_validation_is_drawn_from_the_training_rows_only(load):
    cells = [f"{n}.5,{'train' if n < 30 else 'test'}" for n in range(40)]
    first, other = (load(cells, "label,set", validation=0.2, seed=seed) for seed in (0, 1))
    train, validation, test = rows(first)
    assert len(validation) == 6 and sorted(train + validation) == list(range(30))
    assert test == list(range(30, 40))
    assert rows(other)[1] != validation
    assert first.task.mean == pytest.approx(sum(train) / 24 + 0.5)


def test_a_random_split_keeps_equal_sequences_together(tmp_path):
    lines = [f"{sequence},{n}.5\n" for n, sequence in enumerate(SEQUENCES * 2)]
    (path := tmp_path / "table.csv").write_text("sequence,label\n" + "".join(lines))
    split = rows(load_dataset(EsmData(train=path, validation=0.25, test=0.1), 0))
    assert [len(part) for part in split] == [52, 20, 8]
    assert sum(len(set(part)) for part in split) == 40


def test_splits_from_files_of_ids(load, tmp_path):
    (train := tmp_path / "train.txt").write_text("ID\np0\n\n>p1 a note\n")
    (validation := tmp_path / "val.txt").write_bytes(b"\xef\xbb\xbfp3\r\np4\r\n")
    cells = ["a", "b", "a", "b", "a"]
    assert rows(load(cells, ids={"validation": validation})) == [[0, 1, 2], [3, 4], []]
    with pytest.warns(StokerWarning, match=r"table.csv, line 4 \(p2\): .*no file of ids"):
        assert rows(load(cells, ids={"train": train, "test": validation})) == [[0, 1], [], [3, 4]]
    with pytest.warns(StokerWarning, match=r"val.txt, line 2 \(p4\): ids that have no"):
        load(cells[:4], ids={"validation": validation})
    validation.write_text("p3\np1\n")
    with pytest.raises(StokerError, match=r"val.txt, line 2: p1 is also in .*train.txt"):
        load(cells, ids={"train": train, "validation": validation})


def test_splits_from_tables_warn_of_leaks_and_new_classes(load, tmp_path):
    (other := tmp_path / "other.tsv").write_text(
        f"seq\tlabel\n{SEQUENCES[9]}\tc\n{SEQUENCES[0]}\ta\n"
    )
    with pytest.warns(StokerWarning) as caught:
        assert rows(load(["a", "b"], validation=other)) == [[0, 1], [9, 0], []]
    new_class, leak = (str(each.message) for each in caught if each.category is StokerWarning)
    assert "line 2 (c): no training row" in new_class
    assert "line 3 (line_3): held-out sequences" in leak


def test_the_deeploc_table(real_data):
    path = real_data / "protein/deeploc_small.csv"
    dataset = load_dataset(EsmData(train=path, validation=0, max_residues=256, long="cut"), 0)
    assert "and cut; 1,655 train, 0 validation, 490 test; 10 classes: Cell" in dataset.summary
