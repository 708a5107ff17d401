"""`risk_coverage`."""

from itertools import permutations

import numpy as np
import pytest
from matplotlib.figure import Figure
from samples import make_multiclass

import calibrant as cb


def compute_risks(is_error):
    """Return the error rate among the first k samples, for each k."""
    return np.cumsum(is_error) / np.arange(1, len(is_error) + 1)


def test_risk_coverage_matches_definition():
    probs, y, _ = make_multiclass()
    is_error = (probs.argmax(axis=1) != y)[np.argsort(-probs.max(axis=1))]
    result = cb.risk_coverage(probs, y)
    assert result.area == pytest.approx(compute_risks(is_error).mean())
    assert result.best_area == pytest.approx(compute_risks(np.sort(is_error)).mean())
    assert result.to_frame()["risk"].to_numpy() == pytest.approx(compute_risks(is_error))
    assert result.plot(Figure().subplots()).lines[0].get_ydata()[-1] == pytest.approx(is_error.mean())
    assert "among the surest 50%" in str(result)


def test_area_with_ties_averages_over_permutations():
    expected = np.mean([compute_risks([0, *order, 1]) for order in permutations([1, 1, 0, 0])])
    from_labels = cb.risk_coverage([0.9, 0.4, 0.4, 0.4, 0.4, 0.1], [1, 0, 0, 1, 1, 0], notion="full")
    from_counts = cb.risk_coverage([0.9, 0.4, 0.1], cb.Counts([1, 2, 0], [1, 4, 1]), notion="full")
    assert from_labels.area == pytest.approx(expected)
    assert from_counts.area == pytest.approx(expected)
