import pytest

from tests.nnue.train.runs import Trainer, demo_games


@pytest.fixture(scope="session")
def games(tmp_path_factory):
    """A file of a few hundred real games."""
    path = tmp_path_factory.mktemp("games") / "games.vf"
    path.write_bytes(b"".join(demo_games()[:300]))
    return path


@pytest.fixture
def train(games, tmp_path):
    return Trainer(games, tmp_path)
