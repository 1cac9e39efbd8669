import csv
import signal

import pytest
import torch

from stoker.esm import Esm2
from tests.esm.commands import stoker, stoker_main
from tests.esm.test_infer import FIXTURE, die_after_parts
from tests.esm.tiny import random_proteins, write_fasta
from tests.run.processes import needs_fork, run_ranks

WILD_TYPE = "MKTAYIAKQR"


@pytest.fixture
def score(tiny, tmp_path):
    def score(mutants=None, *options, sequences=(WILD_TYPE,), fails=False):
        inputs = [write_fasta(tmp_path / "wild.fasta", sequences)]
        if mutants is not None:
            inputs.append(tmp_path / "mutants")
            inputs[-1].write_bytes(mutants.encode())
        output = tmp_path / "scores.csv"
        result = stoker(
            "esm", "score", *inputs, "-o", output, "--model", tiny, *options, fails=fails
        )
        if fails:
            assert not list(tmp_path.glob("scores*"))
            return result
        header, *rows = csv.reader(output.read_text().splitlines())
        assert header == ["mutant", "score"]
        return [(name, cell and float(cell)) for name, cell in rows], result

    return score


@pytest.fixture(scope="module")
def effect(tiny):
    """By transformers: of `new` at a position from 1."""
    from transformers import EsmForMaskedLM

    model, index = EsmForMaskedLM.from_pretrained(tiny), Esm2.TOKENS.index

    @torch.no_grad()
    def effect(position, new, sequence=WILD_TYPE, masked=True):
        tokens = torch.tensor([[0, *map(index, sequence), 2]])
        if masked:
            tokens[0, position] = index("<mask>")
        log_p = model(tokens).logits[0, position].log_softmax(0)
        return float(log_p[index(new)] - log_p[index(sequence[position - 1])])

    return effect


@pytest.mark.parametrize("masked", [True, False])
def test_every_single_substitution_agrees_with_transformers(score, effect, masked):
    rows, _ = score(None, "--method", "masked-marginals" if masked else "wt-marginals")
    assert len(dict(rows)) == 190 and rows[0][0] == "M1A" and rows[-1][0] == "R10Y"
    for name, value in rows[::7]:
        assert value == pytest.approx(effect(int(name[1:-1]), name[-1], masked=masked), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("A4G\nK2R:R10W\nWT\n", []),
        ("\ufeffa4g\r\n\r\nK2R, R10W\r\nM1M\r\n", []),
        ("hgvs_pro\np.Ala4Gly\np.[Lys2Arg;Arg10Trp]\np.Met1=\n", []),
        ("My scan\nid;Mutation\n1;A27G\n2;K25R/R33W\n3;wt\n", ["--offset", 23]),
        ("MKTGYIAKQR\nMRTAYIAKQW\nMKTAYIAKQR\n", []),
        (">a\nMKTGY\nIAKQR\n>b\nmrtayiakqw*\n>c\nMKTAYIAKQR\n", []),
        ("mutated_sequence\nMKTGYIAKQR\nMRTAYIAKQW\nMKTAYIAKQR\n", []),
    ],
)
def test_mutants_as_people_write_them(score, effect, text, options):
    rows, result = score(text, *options)
    expected = [effect(4, "G"), effect(2, "R") + effect(10, "W"), 0]
    assert [value for _, value in rows] == pytest.approx(expected, abs=1e-4)
    assert "Warning" not in result.stderr and not result.stdout


def test_spearman_is_over_the_rows_with_a_score_and_a_measurement(score, effect):
    low, middle, high = sorted("CDE", key=lambda new: effect(4, new))
    text = f"mutant,DMS_score,b\nA4{low},1,3\nA4{middle},3,2\nA4{high},2,1\nA4*,9,9\nA4W,NA,\n"
    rows, result = score(text)
    assert result.stdout == "Spearman 0.5000 with the 3 measurements\n"
    assert rows[3] == ("A4*", "") and "from the column 'DMS_score'" in result.stderr
    assert "Spearman -1.0000" in score(text, "--label-column", "b")[1].stdout


def test_a_stop_is_not_scored_as_the_unknown_residue(score, effect):
    rows, result = score("A4X\nMKTXYIAKQR\nA4G\n")
    assert rows == [("A4X", ""), ("A4X", ""), ("A4G", pytest.approx(effect(4, "G"), abs=1e-4))]
    assert "were given no score" in " ".join(result.stderr.split())
    assert score(">stop\nMKT*YIAKQR\n>same\nMKTAYIAKQR\n")[0] == [("A4X", ""), ("WT", 0)]


def test_a_long_protein_is_read_around_each_position(score, effect):
    [long] = random_proteins([1500])
    starts = {3: 0, 700: 188, 1499: 478}
    rows, _ = score("".join(f"{long[at - 1]}{at}W\n" for at in starts), sequences=[long])
    expected = [effect(at - start, "W", long[start:][:1022]) for at, start in starts.items()]
    assert [value for _, value in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("A4G\nA5G\n", [], "line 2: A5G expects A at 5 of the wild type, but it has Y there"),
        ("A27G\nK25R\n", [], "numbered 1 to 10. With --offset 23, every mutant fits"),
        ("R0G\n", [], "numbered 1 to 10"),
        ("A4G:A4C\n", [], "changes one position twice"),
        ("A4G\n4G\n", [], "line 2: expected substitutions"),
        (">a\nMKTAYIAKQ\n", [], "line 1: expected 10 residues"),
        ("mutant\n", [], "found none"),
        ("mutant,y\nA4G,1\n", ["--label-column", "z"], "headed 'z'"),
        (None, ["--label-column", "z"], "give that table too"),
        ("A4G\n", ["--plot", "a.jpg"], "ending in .png"),
        ("A4G\n", ["--model", FIXTURE], "has no lm_head"),
    ],
)
def test_mistakes_get_a_message_and_no_output(score, text, options, message):
    assert message in " ".join(score(text, *options, fails=True).stderr.split())


def test_the_wild_type_is_one_sequence(score):
    assert "line 3: expected one" in score(sequences=["MK", "GS"], fails=True).stderr


def test_the_heat_map_shows_the_scores(score, tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda f, path, **_: figures.append(f) or path.touch())
    rows, _ = score("K12R\nA14G\n", "--offset", 10, "--plot", tmp_path / "map.png")
    axes = figures[0].axes[0]
    letters = [label.get_text() for label in axes.get_yticklabels()]
    values = axes.images[0].get_array()
    assert axes.get_xlim() == (11.5, 14.5) and values.mask[:, 1].all()
    shown = [values[letters.index("R"), 0], values[letters.index("G"), 2]]
    assert shown == pytest.approx([value for _, value in rows])


@needs_fork
def test_a_killed_job_resumes_on_two_processes(tiny, tmp_path):
    fasta = write_fasta(tmp_path / "a.fasta", random_proteins([150]))  # three parts
    command = ["esm", "score", fasta, "--model", tiny, "-o"]
    run_ranks(stoker_main, *command, tmp_path / "a.csv").check()
    assert run_ranks(die_after_parts, 1, *command, tmp_path / "b.csv").codes == [-signal.SIGKILL]
    outcome = run_ranks(stoker_main, *command, tmp_path / "b.csv", world_size=2).check()
    assert "Resuming: 35% was done" in outcome.outputs[0]
    assert (tmp_path / "b.csv").read_bytes() == (tmp_path / "a.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "spearman"), [("masked", "0.399"), ("wt", "0.37")])
def test_the_published_scores_of_a_beta_lactamase(real_data, published, tmp_path, method, spearman):
    fasta, table = (real_data / "protein" / name for name in ("blat.fasta", "blat_8M_scores.csv"))
    options = ["-o", tmp_path / "a.csv", "--model", "8M", "--method", f"{method}-marginals"]
    assert f"Spearman {spearman}" in stoker("esm", "score", fasta, table, *options).stdout
    found, expected = (
        [float(row[column]) for row in csv.DictReader(path.read_text().splitlines())]
        for path, column in [(tmp_path / "a.csv", "score"), (table, f"{method}_marginal")]
    )
    assert found == pytest.approx(expected, abs=1e-3)
