import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from stoker.nnue import BatchLoader
from stoker.nnue.tools.plots import chess_panels, fit_piece_squares
from tests.nnue.train.runs import DEMO_GAMES, Trainer, demo_games, stoker_command


@pytest.fixture
def train(tmp_path):
    (tmp_path / "games.vf").write_bytes(b"".join(demo_games()[:100]))
    return Trainer(tmp_path / "games.vf", tmp_path)


def test_a_piece_square_table_is_found_again():
    ranks, files = np.divmod(np.arange(64), 8)
    table = np.array([[100], [300], [320], [500], [900], [0]]) + 10 * ranks - 4 * files
    with BatchLoader(DEMO_GAMES, 20_000) as loader:
        _, positions = loader.next_batch()
    weights = torch.tensor([*table.ravel(), *-table[:, np.arange(64) ^ 56].ravel(), 0])
    values = fit_piece_squares(
        positions, 15 + weights[positions.stm.long()].sum(1).double().numpy()
    )
    assert np.isnan(values[0, [*range(8), *range(56, 64)]]).all()
    errors = values - table
    errors[5] -= np.nanmedian(errors[5])  # a king's value is known only up to a constant
    assert np.nanmedian(np.abs(errors), axis=1).max() < 4


@pytest.mark.parametrize(
    "target",
    [
        ["loss.wdl=0.7"],
        ["loss.win_rate_model=true"],
        ["train.steps=null", "train.stages=[{steps: 2, wdl: 0.7}]"],
    ],
)
def test_the_true_scores_are_the_data_s_whatever_the_target(train, tmp_path, target):
    fen = "4k3/8/8/8/8/8/{}/4K3 w - - 0 30"
    lines = [f"{fen.format('P7')} | 300 | 0.0", f"{fen.format('p7')} | -200 | 1.0"]
    (tmp_path / "text").write_text("\n".join([*lines, f"{fen.format('8')} | - | 0.5"]))
    run = train(f"data.train={tmp_path / 'text'}", "data.validation=0", *target)
    scores, boards = chess_panels([run.dir])
    assert sorted(scores.args[2]) == pytest.approx([-200, 300], abs=0.1)
    axes = Figure().add_subplot()
    boards(axes)
    assert [board.get_title().split()[0] for board in axes.child_axes[:6:5]] == ["Pawn", "King"]


def test_report_draws_them_or_says_why_not(train, tmp_path):
    run, picture = train("model.output_buckets=2", "model.mirror=true"), tmp_path / "report.svg"
    assert stoker_command("report", run.dir, "-o", picture).exit_code == 0
    assert "predicted against true" in picture.read_text()
    assert "piece-square values" in picture.read_text()

    (tmp_path / "games.vf").unlink()
    assert "No chess panels" in stoker_command("report", run.dir, "-o", picture).stderr
    assert "piece-square values" not in picture.read_text()
