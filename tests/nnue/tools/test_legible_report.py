from itertools import combinations

from matplotlib.figure import Figure

from tests.nnue.train.runs import DEMO_GAMES, Trainer, stoker_command


def test_titles_stay_apart_and_inside_the_picture(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(
        Figure, "savefig", lambda self, path, **_: (figures.append(self), path.touch())
    )
    train = Trainer(DEMO_GAMES, tmp_path)
    small = "data.shuffle_buffer=4096", "data.validation=0.01"
    run = train(*small, name="a/long/way/down/runs/nnue-demo-20261227-113306")
    stoker_command("report", run.dir, "-o", tmp_path / "report.png")
    (figure,) = figures
    figure.draw_without_rendering()
    boxes = [axes.title.get_window_extent() for axes in figure.axes]
    assert len(boxes) == 4
    assert all(box.x0 >= 0 and box.x1 <= figure.bbox.x1 for box in boxes)
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
