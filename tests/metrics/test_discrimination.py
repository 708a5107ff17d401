"""`auroc` and its interval, against brute force, scikit-learn and a published study."""

from dataclasses import astuple

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_multiclass
from scipy.special import logit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import calibrant as cb


def test_auroc_tied_scores_matches_pairwise_delong():
    probs, y, _ = make_binary(300)
    probs = probs.round(1)
    concordance = np.sign(probs[y == 1, None] - probs[y == 0]) / 2 + 0.5
    variance = sum(concordance.mean(axis).var(ddof=1) / concordance.shape[1 - axis] for axis in (0, 1))
    expected = concordance.mean(), *norm.interval(0.9, concordance.mean(), np.sqrt(variance))
    assert astuple(cb.auroc(probs, y, confidence_level=0.9)) == pytest.approx(expected)


def test_auroc_pima_study_matches_published_interval(shared):
    study = pl.read_csv(shared / "studies" / "pima_binary.csv")
    result = cb.auroc(study["risk"], study["outcome"])
    assert astuple(result) == pytest.approx((0.86588226, 0.82635542, 0.90540909), abs=1e-7)


def test_auroc_weights_and_multiclass_match_scikit_learn():
    probs, y, _ = make_binary()
    options = {"sample_weight": np.random.default_rng(1).random(2000)}
    assert cb.auroc(probs, y, **options).estimate == pytest.approx(roc_auc_score(y, probs, **options))
    probs, y, _ = make_multiclass()
    assert cb.auroc(probs, y).estimate == pytest.approx(roc_auc_score(y, probs, multi_class="ovr"))
    top_label_area = roc_auc_score(probs.argmax(axis=1) == y, probs.max(axis=1))
    assert cb.auroc(probs, y, notion="top-label").estimate == pytest.approx(top_label_area)


def test_auroc_saturating_logits_keep_their_order():
    probs, y, _ = make_binary()
    assert cb.auroc(500 * logit(probs), y, logits=True) == cb.auroc(probs, y)


def test_auroc_counts_equal_expanded_samples():
    probs, event_counts = np.array([0.1, 0.3, 0.6]), np.array([10, 40, 55])
    expanded = cb.auroc(probs.repeat(100), (np.arange(100) < event_counts[:, None]).ravel())
    assert astuple(cb.auroc(probs, cb.Counts(event_counts, [100] * 3))) == pytest.approx(astuple(expanded))


def test_auroc_duplicates_within_clusters_add_no_information():
    probs, y, _ = make_binary(500)
    duplicated = cb.auroc(probs.repeat(4), y.repeat(4), clusters=np.arange(2000) // 4)
    assert astuple(duplicated) == pytest.approx(astuple(cb.auroc(probs, y)), abs=1e-3)


def test_auroc_perfect_ranking_of_four_samples_has_wide_interval():
    assert 0.1 < cb.auroc([0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1]).low < 0.2


@pytest.mark.parametrize("probs", [[0.1, 0.2], [[0.1, 0.2, 0.7], [0.3, 0.3, 0.4]]])
def test_auroc_single_class_raises(probs):
    with pytest.raises(ValueError, match="both outcomes"):
        cb.auroc(probs, [1, 1])
