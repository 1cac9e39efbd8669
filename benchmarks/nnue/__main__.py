"""Whole NNUE training (reading, shuffling, the optimizer) against PyTorch alone. Linux only."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chess_data import PIECES, write_file
from benchmarks.nnue.baselines import Bag, Dense, Tuned
from benchmarks.nnue.trainers import BATCH_SIZE, Stoker, Trainer, positions_a_second
from stoker import native
from stoker.nnue import Network
from stoker.nnue.data.settings import SHUFFLE_BUFFER
from stoker.terminal import format_count, format_table

KING_BUCKETS = (0, 0, 1, 1, 2, 2, 2, 2, *[3] * 24)
POSITIONS = 6 * SHUFFLE_BUFFER  # a file of one shuffle buffer would be decoded only once
GOALS = {  # on endgame data
    "avx512": {"dense": "80x", "tuned": "4x"},
    "avx2": {"dense": "35x"},
}


def against_baselines(folder: Path, rounds: int) -> Iterator[tuple[object, ...]]:
    goals = GOALS.get(native.load().isa, {})
    yield "pieces", "H", "dense", "tuned", "stoker", "/ dense", "/ tuned", "2 threads", "/ 1 thread"
    yield "goal", *[""] * 4, goals.get("dense", ""), goals.get("tuned", ""), "", "1.7x"
    for phase, pieces in PIECES.items():
        path = write_file(folder / f"{phase}.bf", "bullet", POSITIONS, phase)
        for hidden in (256, 1024):
            trainers = {
                "dense": Trainer(Dense(hidden), path, steps=1),
                "tuned": Trainer(Tuned(hidden), path, steps=8),
                "one": Stoker(Network(hidden), path),
                "two": Stoker(Network(hidden), path, threads=2),
            }
            dense, tuned, one, two = positions_a_second(trainers, rounds).values()
            yield (
                *(pieces, hidden, *map(format_count, (dense, tuned, one))),
                *(f"{one / dense:.0f}x", f"{one / tuned:.1f}x"),
                *(format_count(two), f"{two / one:.2f}x"),
            )


def variants(folder: Path, rounds: int) -> Iterator[tuple[object, ...]]:
    bullet = write_file(folder / "variants.bf", "bullet", POSITIONS)
    binpack = write_file(folder / "variants.binpack", "binpack", POSITIONS)
    bucketed = Network(mirror=True, king_buckets=KING_BUCKETS, output_buckets=8)
    trainers = {
        "plain": Stoker(Network(), bullet),
        "from a filtered binpack": Stoker(Network(), binpack),
        "4 king and 8 output buckets": Stoker(bucketed, bullet),
        "three layers": Stoker(Network(layers=(16, 32)), bullet),
        "eager embedding_bag": Trainer(Bag(256, layers=(16, 32)), bullet, steps=2),
    }
    speeds = positions_a_second(trainers, rounds)
    yield "H=256, one thread", "speed", "against", "its speed", "ratio", "goal"
    for name, peer, goal in (
        ("from a filtered binpack", "plain", "0.8x"),
        ("4 king and 8 output buckets", "plain", "0.6x"),
        ("three layers", "eager embedding_bag", "8x"),
    ):
        ours, theirs = speeds[name], speeds[peer]
        yield name, format_count(ours), peer, format_count(theirs), f"{ours / theirs:.2f}x", goal


def profile(folder: Path, rounds: int) -> Iterator[tuple[object, ...]]:
    trainer = Stoker(Network(), write_file(folder / "profile.bf", "bullet", POSITIONS))
    for _ in range(rounds):
        trainer()
    total, positions = trainer.seconds.total(), rounds * trainer.steps * BATCH_SIZE
    yield "H=256, one thread", "ns a position", "share"
    for part, seconds in trainer.seconds.items():
        yield part, f"{1e9 * seconds / positions:.0f}", f"{seconds / total:.0%}"


def main() -> None:
    tables = {"baselines": against_baselines, "variants": variants, "profile": profile}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Positions a second, with the {native.load().isa} build")
    for name in [arguments.only] if arguments.only else tables:
        with tempfile.TemporaryDirectory() as folder:
            rows = list(tables[name](Path(folder), arguments.rounds))
        print("\n" + format_table(rows, right=range(1, len(rows[0]))))


if __name__ == "__main__":
    main()
