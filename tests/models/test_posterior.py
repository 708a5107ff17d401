"""The contract of the `Posterior` interface, for the binary and the multiclass model."""

import numpy as np
import pytest
from samples import make_calibration_data, make_dataset, make_posterior, predict_held_out

from calibrant._data.distances import L1, compute_vece_terms
from calibrant._maps.primitives import apply_map

pytestmark = pytest.mark.parametrize("n_classes", [2, 3, 9])


def test_posterior_queries_are_consistent_and_match_true_error(n_classes):
    probs, y, true_probs = make_dataset(n_classes, 6000)
    true_error = np.abs(true_probs - probs).sum() / 6000
    posterior, oof_probs = make_posterior(probs, y), predict_held_out(probs, y)
    distances = posterior.compute_distances(L1)
    assert posterior.effective_n == 6000
    assert distances.weight_fraction.sum() == pytest.approx(1)
    assert distances.error_draws.mean() == pytest.approx(true_error, rel=0.15)
    assert distances.plugin @ distances.weight_fraction == pytest.approx(true_error, rel=0.15)
    vece_terms = compute_vece_terms(make_calibration_data(probs, y), oof_probs, L1)
    assert posterior.compute_vece(L1) == pytest.approx(vece_terms.mean())
    for calibrated in (oof_probs, apply_map(posterior.to_map(logits=False, keep_order=False), probs)):
        assert np.abs(calibrated - true_probs).sum() / 6000 < 0.25 * true_error


def test_effective_n_with_duplicates_in_clusters_equals_cluster_count(n_classes):
    probs, y, _ = make_dataset(n_classes, 400)
    posterior = make_posterior(probs.repeat(5, axis=0), y.repeat(5), clusters=np.arange(400).repeat(5))
    assert posterior.effective_n == pytest.approx(400, rel=0.05)
