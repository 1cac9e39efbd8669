"""How an engine's printed evaluations relate to stoker's own."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import chess
import numpy as np
from numpy.typing import NDArray

from stoker.nnue.export.net import QuantisedNet
from stoker.nnue.model.features import features_of
from stoker.nnue.play.static_eval import Evaluations

Values = NDArray[np.float64]
View = Literal["stm", "white"]  # whom a positive evaluation favours
VIEWS: tuple[View, ...] = ("stm", "white")

_LEAST_SPREAD = 5  # times the rounding; evaluations that vary less would fit anything
_FLAT_NET = 50  # the spread of a hardly trained net's evaluations
_LEAST_SCALING = 0.05  # the range of a factor that depends on material, as a share of it


class Fit(NamedTuple):
    """The engine prints stoker's evaluation times a factor, for each position."""

    factors: Values
    by_material: bool


def evaluate(net: QuantisedNet, boards: Sequence[chess.Board]) -> Values:
    evaluator = net.evaluator()
    return np.array([evaluator(*features_of(board.fen())) for board in boards], np.float64)


def for_side_to_move(printed: Evaluations, boards: Sequence[chess.Board], view: View) -> Values:
    signs = [-1 if view == "white" and board.turn == chess.BLACK else 1 for board in boards]
    return np.asarray(np.multiply(printed.printed, signs), np.float64)


def fit_factors(
    ours: Values, theirs: Values, boards: Sequence[chess.Board], decimals: int
) -> Fit | None:
    """One factor, or else one that is linear in the material, as many engines scale their net.

    None unless it explains every position, up to the rounding on both sides.
    """
    kinds = chess.PIECE_TYPES[:5]
    counts = [[(b.pieces(kind, True) | b.pieces(kind, False)) for kind in kinds] for b in boards]
    material = np.array([[1, *map(len, row)] for row in counts], np.float64)
    for terms in (material[:, :1], material):
        factors = terms @ np.linalg.lstsq(ours[:, None] * terms, theirs)[0]
        rounding = 1.5 * 10.0**-decimals + 2 * np.abs(factors)
        is_close = (np.abs(theirs - factors * ours) <= rounding).all()
        if is_close and theirs.std() > _LEAST_SPREAD * rounding.max():
            return Fit(factors, np.ptp(factors) > _LEAST_SCALING * abs(factors.mean()))
    return None


def follows(net: QuantisedNet, boards: Sequence[chess.Board], printed: Evaluations) -> bool | None:
    """Whether the engine evaluates with this net, in any unit and for either side.

    None for a net whose evaluations vary too little to tell.
    """
    ours = evaluate(net, boards)
    views = (for_side_to_move(printed, boards, view) for view in VIEWS)
    if any(fit_factors(ours, theirs, boards, printed.decimals) for theirs in views):
        return True
    return None if ours.std() < _FLAT_NET else False
