"""`compare_calibrators`."""

import pytest
from samples import make_binary, make_multiclass

import calibrant as cb


def test_compare_calibrators_on_miscalibrated_input_finds_significant_gain():
    probs, y, _ = make_binary(3000)
    result = cb.compare_calibrators(probs, y)
    assert result.gains[result.best].brier_gain.low > 0
    assert result.gains["leave it alone"].brier == pytest.approx(cb.brier_score(probs, y))


def test_compare_calibrators_on_calibrated_input_selects_no_calibrator():
    result = cb.compare_calibrators(*make_multiclass(400, slope=1)[:2])
    assert result.best == "leave it alone"
    assert result.to_frame()["calibrator"].to_list() == list(result.gains)


def test_compare_calibrators_measures_gain_out_of_fold():
    # The in-sample gain of isotonic regression is never negative.
    result = cb.compare_calibrators(*make_binary(200, slope=1)[:2])
    assert result.gains["isotonic"].brier_gain.estimate < 0
