"""Elo and the SPRT, from the scores of pairs of games. The formulas are those of fastchess.

The two games of a pair share an opening, so they are not independent, and the pair is the sample.
A pentanomial count has the pairs that scored 0, 0.5, 1, 1.5 and 2 points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

_SCORES = (0.0, 0.25, 0.5, 0.75, 1.0)
_Z = NormalDist().inv_cdf(0.975)
_ERROR_RATE = 0.05  # of an SPRT, of either kind
_UNSEEN_PAIRS = 1e-3  # stands for a count of 0, with which the likelihood may have no maximum
_BISECTIONS = 60

LLR_BOUND = math.log((1 - _ERROR_RATE) / _ERROR_RATE)


class Estimate(NamedTuple):
    elo: float
    error: float  # half of the 95% interval
    is_rough: bool = False  # the usual formula had no answer


def estimate_elo(pentanomial: Sequence[int]) -> Estimate:
    score, margin = _score_and_margin(pentanomial)
    if 0 < margin < min(score, 1 - score):
        return Estimate(_elo(score), (_elo(score + margin) - _elo(score - margin)) / 2)
    return _rough_estimate(score, sum(pentanomial))


def excludes_zero(pentanomial: Sequence[int]) -> bool:
    """Of the interval. After a one-sided match, its far end may make `error` larger than `elo`."""
    (score, margin), estimate = _score_and_margin(pentanomial), estimate_elo(pentanomial)
    return abs(estimate.elo) > estimate.error if estimate.is_rough else abs(score - 0.5) > margin


def _score_and_margin(pentanomial: Sequence[int]) -> tuple[float, float]:
    pairs = sum(pentanomial)
    score = sum(map(math.prod, zip(pentanomial, _SCORES, strict=True))) / pairs
    squares = (
        count * (each - score) ** 2 for count, each in zip(pentanomial, _SCORES, strict=True)
    )
    return score, _Z * math.sqrt(sum(squares)) / pairs


def _rough_estimate(score: float, pairs: int) -> Estimate:
    """For pairs that all scored alike, or nearly all went one way.

    The error reaches to the nearer-to-even end of Wilson's interval, which assumes the largest
    variance that this score allows. A clean sweep is given a quarter of a point, to be finite.
    """
    lower, weight = min(score, 1 - score), _Z**2 / pairs
    spread = math.sqrt(weight * lower * (1 - lower) + weight**2 / 4)
    nearest = _elo((lower + weight / 2 + spread) / (1 + weight))
    elo = _elo(max(lower, 1 / (8 * pairs)))
    return Estimate(elo if score <= 0.5 else -elo, nearest - elo, is_rough=True)


def _elo(score: float) -> float:
    return 400 * math.log10(score / (1 - score))


@dataclass(frozen=True)
class Sprt:
    """Tests H0, that the difference is `elo0`, against H1, that it is `elo1`, in logistic Elo."""

    elo0: float
    elo1: float

    def llr(self, pentanomial: Sequence[int]) -> float:
        """The generalised log-likelihood ratio, as M. Van den Bergh defined it for Fishtest."""
        counts = [count or _UNSEEN_PAIRS for count in pentanomial]
        return _log_likelihood(counts, self.elo1) - _log_likelihood(counts, self.elo0)

    def accepted(self, pentanomial: Sequence[int]) -> Literal["H0", "H1"] | None:
        llr = self.llr(pentanomial)
        return "H1" if llr >= LLR_BOUND else "H0" if llr <= -LLR_BOUND else None


def _log_likelihood(counts: Sequence[float], elo: float) -> float:
    """Of the likeliest distribution with this Elo's mean, less that of the observed one.

    It gives a score x the observed share over 1 + t*(x - mean), for the t at which those sum to 1.
    """
    mean = 1 / (1 + 10 ** (-elo / 400))
    terms = [(count, score - mean) for count, score in zip(counts, _SCORES, strict=True)]
    low, high = -1 / (1 - mean), 1 / mean
    for _ in range(_BISECTIONS):
        t = (low + high) / 2
        if sum(count * gap / (1 + t * gap) for count, gap in terms) > 0:
            low = t
        else:
            high = t
    return -sum(count * math.log1p(t * gap) for count, gap in terms)
