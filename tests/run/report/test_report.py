import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.run.report.plots import loss_panels, save_panels
from stoker.run.report.table import History


def make_run(name, rows, config=None):
    Path(name).mkdir()
    Path(name, "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if config:
        Path(name, "config.yaml").write_text(config)


def report(*arguments):
    result = CliRunner().invoke(main, ["report", *arguments])
    return result, [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()]


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"step": 10, "samples": 1000, "seconds": 1, "loss": 0.9, "lr": 1, "val_loss": 0.5},
        {"step": 2000, "samples": 200_000, "seconds": 2, "loss": 0.7, "val_loss": 0.25},
        {"step": 3000, "samples": 372_500, "seconds": 3725, "loss": 0.123456, "val_loss": 0.3},
    ]
    make_run("a", rows, "run: {dir: a}\nseed: 1\noptim: {lr: 0.1}\n")
    rows = [{"step": 5, "loss": 2, "accuracy": 0.5, "note": "text"}, {"step": 6, "loss": None}]
    make_run("_$b^$", rows, "run: {dir: b}\nseed: 1\noptim: {lr: 0.2}\nlayers: [1, 2]\n")


def test_the_table_compares_results_and_settings():
    metrics = ["loss", "val_loss", "best val_loss", "accuracy"]
    assert report("a", "_$b^$")[1] == [
        ["run", "steps", "samples", "time", "samples/s", *metrics],
        ["a", "3,000", "372k", "1:02:05", "100", "0.12346", "0.3", "0.25 at 2,000", "-"],
        ["_$b^$", "6", "-", "-", "-", "2", "-", "-", "0.5"],
        [""],
        ["setting", "a", "_$b^$"],
        ["optim.lr", "0.1", "0.2"],
        ["layers", "-", "[1, 2]"],
    ]


def test_half_a_last_line_is_normal_and_other_damage_is_reported():
    whole, log = report("a")[1], Path("a/metrics.jsonl")
    log.write_text(log.read_text() + '{"step": 3010, "lo')
    result, table = report("a")
    assert (table, result.stderr) == (whole, "")
    log.write_text("[]\n" + log.read_text())
    result, table = report("a/metrics.jsonl")
    assert table == whole
    assert "left out 2 damaged line(s), from line 1" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: expected a run's folder"),
        (["."], "Did you mean"),
        (["a/config.yaml"], "line 1: expected a JSON object"),
        (["a", "-o", "a/metrics.jsonl"], "expected a name that ends in .png"),
        (["empty", "-o", "x.png"], "nothing to draw"),
    ],
)
def test_bad_arguments(arguments, message):
    make_run("empty", [])
    result, _ = report(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr


def test_curves_hold_the_logged_points_and_thin_long_runs():
    figure = pytest.importorskip("matplotlib.figure")
    make_run("long", [{"step": n, "samples": 10 * n, "loss": n % 2} for n in range(3000)])
    training, validation = figure.Figure().subplots(2)
    draw_training, draw_validation = loss_panels([History.read(Path(n)) for n in ("long", "a")])
    draw_training(training)
    draw_validation(validation)
    assert training.lines[0].get_xydata().tolist() == [[100 * n + 45, 0.5] for n in range(300)]
    (line,) = validation.lines
    assert line.get_xydata().tolist() == [[1000, 0.5], [200_000, 0.25], [372_500, 0.3]]
    assert line.get_color() == training.lines[1].get_color()


def test_any_name_can_be_drawn():
    pytest.importorskip("matplotlib")
    assert report("a", "_$b^$", "-o", "plots/curves.PNG")[0].exit_code == 0
    assert Path("plots/curves.PNG").read_bytes().startswith(b"\x89PNG")


def test_other_panels_join_the_curves():
    pytest.importorskip("matplotlib")
    panels = loss_panels([History.read(Path("a"))])
    save_panels([*panels, lambda axes: axes.set_title("A third")], Path("more.svg"))
    assert all(title in Path("more.svg").read_text() for title in ("Training loss", "A third"))


def test_a_fine_tune_shows_its_saved_model_and_the_metric_that_chose_it():
    from matplotlib.figure import Figure

    rows = [
        {"step": 0, "val_loss": 0.1, "val_mcc": 0.3},
        {"step": 5, "loss": 0.9, "val_loss": 0.7, "val_mcc": 0.6, "test_mcc": 0.4},
        {"step": 10, "loss": 0.8, "val_loss": 0.5, "val_mcc": 0.6},
        {"step": 15, "loss": 0.2, "val_loss": 0.4, "val_mcc": 0.5, "test_mcc": 0.55},
    ]
    make_run("ended", rows, "recipe: esm")
    make_run("extended", rows[:3], "recipe: esm")
    make_run("logged", [rows[0], rows[1] | {"saved_step": 0}], "recipe: esm")
    assert [row[5:] for row in report("ended", "extended", "logged")[1]] == [
        ["saved step", "loss", "val_loss", "val_mcc", "test_mcc"],
        ["10", "0.8", "0.5", "0.6", "0.55"],
        ["10", "0.8", "0.5", "0.6", "-"],
        ["0", "-", "0.1", "0.3", "0.4"],
    ]
    loss_panels([History.read(Path("ended"))])[-1](axes := Figure().add_subplot())
    assert axes.get_title() == "Validation MCC"
    assert axes.lines[-1].get_xydata().tolist() == [[10, 0.6]]


@pytest.mark.parametrize(
    ("first", "second", "caveat"),
    [
        (
            "loss: {wdl: 0}",
            "loss: {wdl: 0.5}",
            "by loss or val_loss, since they differ in loss.wdl.",
        ),
        ("data: {validation: 0.1}", "data: {validation: 0.2}", "by val_loss, since"),
        ("loss: {wdl: 0, final_wdl: 1}", "loss: {wdl: 1}", "by loss, since"),
        (
            "data: {train: a, validation: [v]}",
            "data: {train: b, validation: [v]}",
            "by loss, since",
        ),
        ("train: {stages: [{wdl: 0}]}", "train: {stages: [{steps: 1}]}", "in train.stages."),
        ("train: {stages: [{steps: 2}]}", "train: {steps: 1}", None),
        ("loss: {wdl: 0, l1: 0}\noptim: {lr: 1}", "loss: {wdl: 0}\ndata: {batch_size: 8}", None),
    ],
)
def test_it_says_which_losses_do_not_compare(first, second, caveat):
    for name, config in {"x": first, "y": second}.items():
        make_run(name, [{"step": 1, "loss": 1, "val_loss": 1}], f"recipe: nnue\n{config}")
    shown = report("x", "y")[0].stdout
    assert caveat in shown if caveat else "don't compare" not in shown


def test_a_stored_match_is_shown_and_a_damaged_one_is_named():
    Path("a/matches").mkdir()
    stored = Path(__file__).with_name("fixtures").joinpath("match-1.json").read_text()
    Path("a/matches/1.json").write_text(stored)
    Path("a/matches/2.json").write_text(stored[:40])
    Path("a/matches/3.json").write_text('{"version": 2}')
    result, table = report("a")
    assert table[-1][:5] == ["a", "runs/demo", "-449 ± 91", "200", "1,000 nodes"]
    assert "2.json is left out" in result.stderr
    assert "3.json has format version 2" in result.stderr
