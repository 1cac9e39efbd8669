"""The expected values are those in fastchess's own tests, at its commit 74deac2."""

import math
import random

import pytest

from stoker.nnue.play.elo import Sprt, estimate_elo, excludes_zero


@pytest.mark.parametrize(
    ("pentanomial", "elo", "error"),
    [
        ([34, 54, 63, 64, 75], 55.58, 27.65),
        ([332, 433, 498, 333, 334], -8.64, 10.33),
        ([7895, 8757, 5685, 568, 9999], -21.04, 2.95),
    ],
)
def test_elo_and_its_interval_are_those_of_fastchess(pentanomial, elo, error):
    assert estimate_elo(pentanomial) == pytest.approx((elo, error, False), abs=0.005)


@pytest.mark.parametrize(
    ("pentanomial", "bounds", "llr", "accepted"),
    [
        ([223, 9863, 21279, 10037, 246], (0.5, 2.5), -3.07, "H0"),
        ([871, 26175, 55983, 26678, 821], (0, 2), -4.98, "H0"),
    ],
)
def test_the_llr_is_that_of_fastchess(pentanomial, bounds, llr, accepted):
    assert Sprt(*bounds).llr(pentanomial) == pytest.approx(llr, abs=0.01)
    assert Sprt(*bounds).accepted(pentanomial) == accepted


def test_pairs_that_do_not_vary_still_get_an_interval():
    lost, won, drawn = map(estimate_elo, ([10, 0, 0, 0, 0], [0, 0, 0, 0, 10], [0, 0, 10, 0, 0]))
    # Wilson's 95% interval for 0 of 10 ends at 0.2775, and for 5 of 10 at 0.7634.
    assert lost.elo + lost.error == pytest.approx(400 * math.log10(0.2775 / 0.7225), abs=0.1)
    assert drawn == pytest.approx((0, 400 * math.log10(0.7634 / 0.2366), True), abs=0.1)
    assert won == (-lost.elo, lost.error, True)


def test_a_one_sided_match_is_decided_although_its_error_is_large():
    elo, error, _ = estimate_elo(one_sided := [0, 0, 2, 1, 7])  # from +191 to +1,690
    assert (error > elo, excludes_zero(one_sided), excludes_zero(one_sided[::-1])) == (True,) * 3
    assert not any(map(excludes_zero, ([1, 2, 3, 2, 2], [0, 0, 10, 0, 0], [0, 0, 0, 0, 2])))


def test_the_interval_holds_the_truth_in_95_of_100_matches():
    rng, shares = random.Random(0), [0.05, 0.2, 0.4, 0.25, 0.1]  # which score 0.5375
    matches = [rng.choices(range(5), shares, k=100) for _ in range(2000)]
    estimates = [estimate_elo(list(map(pairs.count, range(5)))) for pairs in matches]
    truth = 400 * math.log10(0.5375 / 0.4625)
    assert 0.93 < sum(abs(e.elo - truth) <= e.error for e in estimates) / 2000 < 0.965
