import time

import pytest

from stoker.terminal import Progress, format_bytes, format_count, format_table, say


def test_markup_and_escapes_stay_text(capsys):
    say("[red]lr[/red] [1.0] :smile: \x1b[2J\u202e")
    assert capsys.readouterr().err == "[red]lr[/red] [1.0] :smile: \\x1b[2J\\u202e\n"


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0"), (999, "999"), (999.6, "1k"), (16384, "16.4k"), (2.05e6, "2.05M")]
)
def test_counts(count, text):
    assert format_count(count) == text


def test_sizes():
    assert [format_bytes(12), format_bytes(3.5e9)] == ["12 B", "3.5 GB"]


def test_columns_line_up_with_wide_letters_and_line_breaks():
    assert format_table([("名前", 1), ("a\nb", 100)], right=[1]) == "名前    1\na b   100"


def test_progress_is_a_plain_line_now_and_then_off_a_terminal(capsys, monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with Progress("train", 100, "positions", completed=20) as progress:
        for _ in range(15):
            now += 1
            progress.advance(units=500)
    assert capsys.readouterr().err == "train  30%  500 positions/s  0:01:10 left\n"
