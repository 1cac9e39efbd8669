import pytest

from tests.nnue.train.runs import demo_games


def with_a_bad_move(games):
    """The second game's first move goes from a square to itself."""
    first, second, *rest = games
    return b"".join([first, second[:32], (27 | 27 << 6).to_bytes(2, "little"), second[34:], *rest])


@pytest.mark.parametrize("key", ["data.train", "data.validation"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (None, "no such file"),
        (lambda games: b"", "empty"),
        (lambda games: b"".join(games)[:-9], "byte "),
        (with_a_bad_move, "byte "),
        (lambda games: bytes(range(256)) * 8, "format"),
    ],
    ids=["missing", "empty", "cut", "corrupt", "other"],
)
def test_a_bad_file_is_named_with_the_cause(train, tmp_path, key, spoil, cause):
    path = tmp_path / "bad.vf"
    if spoil:
        path.write_bytes(spoil(demo_games()[:40]))
    message = train.error(f"{key}={path}")
    assert str(path) in message
    assert cause in message
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_damaged_records_are_skipped_and_counted_on_request(train, tmp_path):
    games = demo_games()[:200]
    (tmp_path / "bad.vf").write_bytes(b"".join(games) + with_a_bad_move(games))
    run = train(f"data.train={tmp_path / 'bad.vf'}", "data.skip_bad=true")
    assert "Damaged records skipped: 1\n" in run.result.stderr


def test_a_filter_that_leaves_nothing_is_named(train, games):
    said = train("data.filter.min_ply=5000", fails=True).result.stderr
    _, message = said.splitlines()  # after the name of the run's folder
    assert str(games) in message
    assert "filter" in message


def test_too_few_games_to_hold_any_out(train, tmp_path):
    (tmp_path / "one.vf").write_bytes(demo_games()[0])
    run = train(f"data.train={tmp_path / 'one.vf'}", "data.validation=0.001")
    assert "Warning: Too few games to hold out 0.001 of them" in run.result.stderr
    assert "validation" not in run.result.stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("model: {hiden: 32}", ["model.hiden", "model.hidden"]),
        ("model: {hidden: 100}", ["model.hidden", "multiple of 8", "4096", "100"]),
        ("model: {activation: gelu}", ["model.activation", "screlu", "gelu"]),
        ("model: {king_buckets: [0, 1]}", ["king_buckets", "32", "64"]),
        ("model: {king_buckets: 0 0 1 l}", ["king_buckets", "whole numbers", "0 0 1 l"]),
        ("model: {layers: [16, 0]}", ["model.layers", "4096"]),
        ("loss: {wdl: 1.5}", ["loss.wdl", "at least 0", "at most 1", "1.5"]),
        ("export: {qa: 0}", ["export.qa", "32767"]),
    ],
)
def test_a_bad_setting_gets_its_file_key_and_range(train, games, tmp_path, line, words):
    config = tmp_path / "mine.yaml"
    config.write_text(f"recipe: nnue\ndata: {{train: '{games}'}}\n{line}\n")
    message = train.error(config=config).replace(",", "")
    assert [word for word in ["mine.yaml", *words] if word not in message] == []
    assert not (tmp_path / "run").exists()
