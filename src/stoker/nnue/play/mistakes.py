"""Mistakes that an engine may make in reading a net, and the evaluations that each would give."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import chess
import numpy as np
from numpy.typing import NDArray

from stoker.errors import ConfigError
from stoker.nnue.export.choice import choose_layout
from stoker.nnue.export.net import QuantisedNet
from stoker.nnue.model.architecture import ACTIVATIONS, bucket_table
from stoker.nnue.model.features import MAX_PIECES, features_of
from stoker.nnue.play.agreement import Values, evaluate

Indices = NDArray[np.int64]
Mistake = tuple[str, Callable[[Sequence[chess.Board]], Values]]  # its words follow "The engine"


def mistakes(net: QuantisedNet) -> Iterator[Mistake]:
    for kind in (_transpositions, _king_mistakes, _bucket_mistakes, _arithmetic_mistakes):
        for text, misread in kind(net):
            yield text, partial(evaluate, misread)
    for text, change in _FEATURE_MISTAKES.items():
        yield text, partial(_with_features, net, change)


def _with(net: QuantisedNet, **settings: Any) -> QuantisedNet:
    return replace(net, architecture=replace(net.architecture, **settings))


def _transpositions(net: QuantisedNet) -> Iterator[tuple[str, QuantisedNet]]:
    """Either way round, since the layout may be the one that transposes."""
    names = [name for name, array in net.arrays.items() if array.ndim == 2 and min(array.shape) > 1]
    dense = [name for name in names if name.startswith("layers.")]
    buckets = net.architecture.output_buckets
    groups = [[name] for name in names] + ([dense] if len(dense) > 1 else [])
    for group in sorted(groups, key=lambda group: group[0] not in dense):
        across = " (output buckets)" if buckets > 1 and group[0] in dense else ""
        text = (
            f"reads {' and '.join(group)}{across} transposed. Swap the indices in the engine, or "
            "export with a layout that has the other `transpose`"
        )
        for parts in sorted({1, buckets if group[0] in dense else 1}):
            for inverse in (False, True):
                changed = {name: _transposed(net.arrays[name], parts, inverse) for name in group}
                yield text, replace(net, arrays=net.arrays | changed)


def _transposed(array: NDArray[Any], parts: int, inverse: bool) -> NDArray[Any]:
    rows, columns = array.shape[0] // parts, array.shape[1]
    shape = (parts, columns, rows) if inverse else (parts, rows, columns)
    return array.reshape(shape).swapaxes(1, 2).reshape(array.shape)


def _king_mistakes(net: QuantisedNet) -> Iterator[tuple[str, QuantisedNet]]:
    architecture, features = net.architecture, net.architecture.features
    buckets = tuple(offset // features.num_features for offset, _ in features.king_table)
    if architecture.mirror:
        unmirrored = _with(net, mirror=False, mirror_side="abcd", king_buckets=buckets)
        yield "doesn't mirror the board, but the net was trained with mirroring", unmirrored
        other = "efgh" if architecture.mirror_side == "abcd" else "abcd"
        text = f"mirrors to the other wing: it keeps the king on {other} (model.mirror_side)"
        yield text, _with(net, mirror_side=other)
    else:
        half = tuple(bucket for square, bucket in enumerate(buckets) if square % 8 < 4)
        for side in ("abcd", "efgh"):
            mirrored = _with(net, mirror=True, mirror_side=side, king_buckets=half)
            yield "mirrors the board, but the net was trained without model.mirror", mirrored
    if table := architecture.king_buckets:
        yield "always uses king bucket 0", _with(net, king_buckets=(0,) * len(table))
        upside_down = tuple(np.reshape(table, (8, -1))[::-1].ravel().tolist())
        text = "has the king buckets upside down. Their table starts at a side's own back rank"
        yield text, _with(net, king_buckets=upside_down)


def _bucket_mistakes(net: QuantisedNet) -> Iterator[tuple[str, QuantisedNet]]:
    buckets, counts = net.architecture.output_buckets, range(MAX_PIECES + 1)
    width = -(-MAX_PIECES // buckets)
    tables = {"always uses output bucket 0": (0,) * len(counts)}
    for less, formula in enumerate(("pieces", "(pieces - 1)", "(pieces - 2)")):
        text = f"picks the output bucket as {formula} / {width} (model.output_bucket_table)"
        tables[text] = tuple(min(max(n - less, 0) // width, buckets - 1) for n in counts)
    for text, table in tables.items():
        if bucket_table(buckets, table) != net.architecture.head_table:
            yield text, _with(net, output_bucket_table=table)


def _arithmetic_mistakes(net: QuantisedNet) -> Iterator[tuple[str, QuantisedNet]]:
    own = net.architecture.activation
    for name in ACTIVATIONS:
        if name != own:
            with suppress(ConfigError):  # the layout's arithmetic has no such activation
                (misread := _with(net, activation=name)).evaluator()
                yield f"activates with {name}, but the net was trained with {own}", misread
    if net.layout != choose_layout("bullet", net.architecture, net.constants):
        return
    for key, usual in {"qa": (127, 128, 181, 255, 256), "qb": (32, 64, 128)}.items():
        for value in usual:
            if value != (stated := getattr(net.constants, key)):
                constants = replace(net.constants, **{key: value})
                layout = choose_layout("bullet", net.architecture, constants)
                text = f"has {key.upper()} = {value}, but the net was exported with {stated}"
                yield text, replace(net, constants=constants, layout=layout)


def _with_features(
    net: QuantisedNet, change: Callable[[Indices, bool], Indices], boards: Sequence[chess.Board]
) -> Values:
    evaluator = net.evaluator()
    changed = (change(np.array(features_of(board.fen())), board.turn) for board in boards)
    return np.array([evaluator(*indices) for indices in changed], np.float64)


def _of_black(is_white: bool) -> Indices:
    """[2, 1]: 1 for Black's perspective. The side to move's comes first."""
    return np.array([[not is_white], [is_white]], np.int64)


_FEATURE_MISTAKES: dict[str, Callable[[Indices, bool], Indices]] = {
    "swaps the perspectives. The side to move's accumulator comes first": lambda x, _: x[::-1],
    "puts White's accumulator first. The side to move's comes first": (
        lambda x, is_white: x if is_white else x[::-1]
    ),
    "doesn't flip the ranks for Black's perspective (square ^ 56)": (
        lambda x, is_white: x ^ 56 * _of_black(is_white)
    ),
    "rotates the board for Black's perspective (square ^ 63), and should flip it (square ^ 56)": (
        lambda x, is_white: x ^ 7 * _of_black(is_white)
    ),
    "numbers the squares from a8. The net numbers them from a1": lambda x, _: x ^ 56,
    "swaps own and opposing pieces. A side's own are the features 0 to 383": (
        lambda x, _: (x + 384) % 768
    ),
}
